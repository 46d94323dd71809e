// Element types and shapes.
#ifndef YONDER_SHAPE_H_
#define YONDER_SHAPE_H_

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace yonder {

// XLA's element types. The numbers are XLA's and the protocol's.
enum class ElementType : int {
  kInvalid = 0,
  kPred = 1,
  kS1 = 30,
  kS2 = 26,
  kS4 = 21,
  kS8 = 2,
  kS16 = 3,
  kS32 = 4,
  kS64 = 5,
  kU1 = 31,
  kU2 = 27,
  kU4 = 22,
  kU8 = 6,
  kU16 = 7,
  kU32 = 8,
  kU64 = 9,
  kF4E2M1FN = 32,
  kF8E3M4 = 29,
  kF8E4M3 = 28,
  kF8E4M3FN = 20,
  kF8E4M3FNUZ = 25,
  kF8E4M3B11FNUZ = 23,
  kF8E5M2 = 19,
  kF8E5M2FNUZ = 24,
  kF8E8M0FNU = 33,
  kBF16 = 16,
  kF16 = 10,
  kF32 = 11,
  kF64 = 12,
  kC64 = 15,
  kC128 = 18,
  kToken = 17,
};

enum class ElementKind { kInvalid, kPred, kSigned, kUnsigned, kFloat, kComplex, kToken };

ElementKind KindOf(ElementType type);
int BitWidth(ElementType type);
// Bytes per element on the host, where a type narrower than a byte takes a whole one.
size_t ByteWidth(ElementType type);
// As in HLO text, such as "f32".
std::string_view NameOf(ElementType type);
absl::StatusOr<ElementType> ParseElementType(std::string_view name);

using Dims = absl::InlinedVector<int64_t, 4>;

// An element type and dimensions; a scalar has none. Data of a shape is dense, row-major and
// little-endian.
struct Shape {
  // Stands, in a cluster's description, for a dimension that the arguments decide.
  static constexpr int64_t kUnknownDim = -1;
  static constexpr size_t kMaxRank = 64;

  ElementType type = ElementType::kInvalid;
  Dims dims;

  // Fails unless data can have this shape: the type is known, no dimension is negative, and
  // neither the rank nor the size is out of range.
  absl::Status Validate() const;

  // These two are meaningful only if the shape is valid.
  uint64_t element_count() const;
  uint64_t byte_size() const { return element_count() * ByteWidth(type); }

  // As in HLO text, such as "f32[2,3]".
  std::string ToString() const;

  friend bool operator==(const Shape&, const Shape&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Shape& shape);

  template <typename Sink>
  friend void AbslStringify(Sink& sink, const Shape& shape) {
    sink.Append(shape.ToString());
  }
  template <typename H>
  friend H AbslHashValue(H hash, const Shape& shape) {
    return H::combine(std::move(hash), shape.type, shape.dims);
  }
};

}  // namespace yonder

#endif  // YONDER_SHAPE_H_
