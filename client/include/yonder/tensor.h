#ifndef YONDER_TENSOR_H_
#define YONDER_TENSOR_H_

#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "yonder/shape.h"

namespace yonder {

// The element type of a C++ type. Those with none, such as bf16, go through bytes.
template <typename T>
inline constexpr ElementType kElementTypeOf = ElementType::kInvalid;
template <>
inline constexpr ElementType kElementTypeOf<bool> = ElementType::kPred;
template <>
inline constexpr ElementType kElementTypeOf<int8_t> = ElementType::kS8;
template <>
inline constexpr ElementType kElementTypeOf<int16_t> = ElementType::kS16;
template <>
inline constexpr ElementType kElementTypeOf<int32_t> = ElementType::kS32;
template <>
inline constexpr ElementType kElementTypeOf<int64_t> = ElementType::kS64;
template <>
inline constexpr ElementType kElementTypeOf<uint8_t> = ElementType::kU8;
template <>
inline constexpr ElementType kElementTypeOf<uint16_t> = ElementType::kU16;
template <>
inline constexpr ElementType kElementTypeOf<uint32_t> = ElementType::kU32;
template <>
inline constexpr ElementType kElementTypeOf<uint64_t> = ElementType::kU64;
template <>
inline constexpr ElementType kElementTypeOf<float> = ElementType::kF32;
template <>
inline constexpr ElementType kElementTypeOf<double> = ElementType::kF64;
template <>
inline constexpr ElementType kElementTypeOf<std::complex<float>> = ElementType::kC64;
template <>
inline constexpr ElementType kElementTypeOf<std::complex<double>> = ElementType::kC128;

template <typename T>
concept Element = kElementTypeOf<T> != ElementType::kInvalid;

// An immutable value in the client's memory: a valid shape and exactly its bytes, dense and
// row-major. Copies share the bytes.
class Tensor {
 public:
  // A token, which has no bytes.
  Tensor();

  // These copy the elements, and fail if their number is not the shape's.
  static absl::StatusOr<Tensor> FromBytes(Shape shape, std::span<const std::byte> bytes);
  template <Element T>
  static absl::StatusOr<Tensor> FromValues(Dims dims, const std::vector<T>& values) {
    Shape shape{kElementTypeOf<T>, std::move(dims)};
    if constexpr (std::is_same_v<T, bool>) {
      const std::vector<uint8_t> unpacked(values.begin(), values.end());
      return FromBytes(std::move(shape), std::as_bytes(std::span(unpacked)));
    } else {
      return FromBytes(std::move(shape), std::as_bytes(std::span(values)));
    }
  }

  // Gathers elements that lie `byte_strides` apart, one stride per dimension, of any sign.
  static absl::StatusOr<Tensor> FromStrided(Shape shape, const std::byte* first,
                                            std::span<const int64_t> byte_strides);

  // Does not copy. The bytes must not change until `owner` is released, which happens, on any
  // thread, when the last copy of the tensor and the last transfer of it are gone.
  static absl::StatusOr<Tensor> Borrow(Shape shape, std::span<const std::byte> bytes,
                                       std::shared_ptr<const void> owner);

  const Shape& shape() const { return shape_; }
  std::span<const std::byte> bytes() const { return bytes_; }

  // The elements, valid while a copy of this tensor lives. Fails if T is not their type.
  template <Element T>
  absl::StatusOr<std::span<const T>> Values() const {
    if (absl::Status status = CheckView(kElementTypeOf<T>, alignof(T)); !status.ok()) return status;
    return std::span(reinterpret_cast<const T*>(bytes_.data()), bytes_.size() / sizeof(T));
  }
  // The one element. Fails if T is not its type, or there is not exactly one.
  template <Element T>
  absl::StatusOr<T> Value() const {
    if (absl::Status status = CheckSingle(kElementTypeOf<T>); !status.ok()) return status;
    T value;
    std::memcpy(&value, bytes_.data(), sizeof(T));
    return value;
  }

  // Such as "f32[2,2] {{1, 2}, {3, 4}}". Beyond `max_elements`, the middles are left out.
  std::string ToString(size_t max_elements = 1000) const;

  // Compares shapes and bytes.
  friend bool operator==(const Tensor& a, const Tensor& b);
  friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

 private:
  Tensor(Shape shape, std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  absl::Status CheckView(ElementType type, size_t alignment) const;
  absl::Status CheckSingle(ElementType type) const;

  Shape shape_;
  std::span<const std::byte> bytes_;
  std::shared_ptr<const void> owner_;
};

template <Element T>
Tensor Scalar(T value) {
  return *Tensor::FromBytes({kElementTypeOf<T>, {}}, std::as_bytes(std::span(&value, 1)));
}

// A tensor of one dimension.
template <Element T>
Tensor Vector(const std::vector<T>& values) {
  return *Tensor::FromValues({static_cast<int64_t>(values.size())}, values);
}

}  // namespace yonder

#endif  // YONDER_TENSOR_H_
