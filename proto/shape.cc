#include "yonder/shape.h"

#include <array>
#include <ostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace yonder {
namespace {

struct TypeInfo {
  std::string_view name = "invalid";
  ElementKind kind = ElementKind::kInvalid;
  int bits = 0;
};

constexpr auto kTypes = [] {
  using enum ElementType;
  using Kind = ElementKind;
  std::array<TypeInfo, 34> types;
  const auto add = [&](ElementType type, std::string_view name, Kind kind, int bits) {
    types[static_cast<size_t>(type)] = {name, kind, bits};
  };
  add(kPred, "pred", Kind::kPred, 1);
  add(kS1, "s1", Kind::kSigned, 1);
  add(kS2, "s2", Kind::kSigned, 2);
  add(kS4, "s4", Kind::kSigned, 4);
  add(kS8, "s8", Kind::kSigned, 8);
  add(kS16, "s16", Kind::kSigned, 16);
  add(kS32, "s32", Kind::kSigned, 32);
  add(kS64, "s64", Kind::kSigned, 64);
  add(kU1, "u1", Kind::kUnsigned, 1);
  add(kU2, "u2", Kind::kUnsigned, 2);
  add(kU4, "u4", Kind::kUnsigned, 4);
  add(kU8, "u8", Kind::kUnsigned, 8);
  add(kU16, "u16", Kind::kUnsigned, 16);
  add(kU32, "u32", Kind::kUnsigned, 32);
  add(kU64, "u64", Kind::kUnsigned, 64);
  add(kF4E2M1FN, "f4e2m1fn", Kind::kFloat, 4);
  add(kF8E3M4, "f8e3m4", Kind::kFloat, 8);
  add(kF8E4M3, "f8e4m3", Kind::kFloat, 8);
  add(kF8E4M3FN, "f8e4m3fn", Kind::kFloat, 8);
  add(kF8E4M3FNUZ, "f8e4m3fnuz", Kind::kFloat, 8);
  add(kF8E4M3B11FNUZ, "f8e4m3b11fnuz", Kind::kFloat, 8);
  add(kF8E5M2, "f8e5m2", Kind::kFloat, 8);
  add(kF8E5M2FNUZ, "f8e5m2fnuz", Kind::kFloat, 8);
  add(kF8E8M0FNU, "f8e8m0fnu", Kind::kFloat, 8);
  add(kBF16, "bf16", Kind::kFloat, 16);
  add(kF16, "f16", Kind::kFloat, 16);
  add(kF32, "f32", Kind::kFloat, 32);
  add(kF64, "f64", Kind::kFloat, 64);
  add(kC64, "c64", Kind::kComplex, 64);
  add(kC128, "c128", Kind::kComplex, 128);
  add(kToken, "token", Kind::kToken, 0);
  return types;
}();

const TypeInfo& InfoOf(ElementType type) {
  const auto index = static_cast<size_t>(type);
  return kTypes[index < kTypes.size() ? index : 0];
}

}  // namespace

ElementKind KindOf(ElementType type) { return InfoOf(type).kind; }
int BitWidth(ElementType type) { return InfoOf(type).bits; }
size_t ByteWidth(ElementType type) { return (InfoOf(type).bits + 7) / 8; }
std::string_view NameOf(ElementType type) { return InfoOf(type).name; }

absl::StatusOr<ElementType> ParseElementType(std::string_view name) {
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].kind != ElementKind::kInvalid && kTypes[i].name == name) {
      return static_cast<ElementType>(i);
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("\"", name, "\" is not an element type; those are named like f32, s8 and pred"));
}

absl::Status Shape::Validate() const {
  if (type == ElementType::kInvalid) {
    return absl::InvalidArgumentError("the shape has no element type");
  }
  if (KindOf(type) == ElementKind::kInvalid) {
    return absl::InvalidArgumentError(
        absl::StrCat("element type ", static_cast<int>(type), " is unknown"));
  }
  if (dims.size() > kMaxRank) {
    return absl::InvalidArgumentError(
        absl::StrCat("the shape has ", dims.size(), " dimensions, and the most is ", kMaxRank));
  }
  if (type == ElementType::kToken && !dims.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(*this, " is invalid: a token has no dimensions"));
  }
  // XLA multiplies dimensions in any order and counts in bits, so an empty shape gets no excuse.
  auto bits = static_cast<int64_t>(ByteWidth(type) * 8);
  for (const int64_t dim : dims) {
    if (dim < 0)
      return absl::InvalidArgumentError(
          absl::StrCat(NameOf(type), "[", absl::StrJoin(dims, ","), "] has a negative dimension"));
    if (dim > 0 && __builtin_mul_overflow(bits, dim, &bits)) {
      return absl::InvalidArgumentError(absl::StrCat("the size of ", *this, " overflows 64 bits"));
    }
  }
  return absl::OkStatus();
}

uint64_t Shape::element_count() const {
  uint64_t count = 1;
  for (const int64_t dim : dims) count *= static_cast<uint64_t>(dim);
  return count;
}

std::string Shape::ToString() const {
  const auto format = [](std::string* out, int64_t dim) {
    if (dim == kUnknownDim) {
      out->push_back('?');
    } else {
      absl::StrAppend(out, dim);
    }
  };
  return absl::StrCat(NameOf(type), "[", absl::StrJoin(dims, ",", format), "]");
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << shape.ToString(); }

}  // namespace yonder
