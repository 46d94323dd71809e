#include "proto/elements.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>

#include "absl/strings/str_cat.h"

namespace yonder::wire {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A floating-point format narrower than f32.
struct SmallFloat {
  // What the format does with its highest codes.
  enum Specials {
    kIeee,            // The highest exponent is infinity or NaN.
    kNanIsAllOnes,    // No infinity.
    kNanIsMinusZero,  // No infinity.
    kNone,
  };
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;

  uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t infinity() const { return ((1U << exponent_bits) - 1) << mantissa_bits; }
  uint32_t largest() const {
    if (specials == kIeee) return infinity() - 1;
    return sign_bit() - (specials == kNanIsAllOnes ? 2 : 1);
  }

  double Decode(uint32_t code) const {
    if (specials == kNanIsMinusZero && code == sign_bit()) return kNan;
    const double sign = (code & sign_bit()) != 0 ? -1 : 1;
    code &= sign_bit() - 1;
    if (code > largest()) return specials == kIeee && code == infinity() ? sign * HUGE_VAL : kNan;
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const uint32_t one = 1U << mantissa_bits;
    const uint32_t mantissa = (code & (one - 1)) | (exponent > 0 ? one : 0);
    return sign * std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  std::optional<uint32_t> Encode(double number) const {
    if (std::isnan(number)) {
      if (specials == kNone) return std::nullopt;
      return specials == kNanIsMinusZero ? sign_bit() : sign_bit() - 1;
    }
    const double magnitude = std::abs(number);
    const uint32_t sign = std::signbit(number) ? sign_bit() : 0;
    const int exponent = std::clamp(std::ilogb(magnitude), 1 - bias, 1024);
    // Codes are in the order of their values, so a mantissa that rounds up carries by itself.
    const double code = std::ldexp(exponent + bias - 1, mantissa_bits) +
                        std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
    if (code > largest()) {
      return specials == kIeee ? std::optional(sign | infinity()) : std::nullopt;
    }
    if (code == 0 && specials == kNanIsMinusZero) return 0;
    return sign | static_cast<uint32_t>(code);
  }
};

SmallFloat FormatOf(ElementType type) {
  switch (type) {
    case ElementType::kF4E2M1FN:
      return {2, 1, 1, SmallFloat::kNone};
    case ElementType::kF8E3M4:
      return {3, 4, 3, SmallFloat::kIeee};
    case ElementType::kF8E4M3:
      return {4, 3, 7, SmallFloat::kIeee};
    case ElementType::kF8E4M3FN:
      return {4, 3, 7, SmallFloat::kNanIsAllOnes};
    case ElementType::kF8E4M3FNUZ:
      return {4, 3, 8, SmallFloat::kNanIsMinusZero};
    case ElementType::kF8E4M3B11FNUZ:
      return {4, 3, 11, SmallFloat::kNanIsMinusZero};
    case ElementType::kF8E5M2:
      return {5, 2, 15, SmallFloat::kIeee};
    case ElementType::kF8E5M2FNUZ:
      return {5, 2, 16, SmallFloat::kNanIsMinusZero};
    case ElementType::kBF16:
      return {8, 7, 127, SmallFloat::kIeee};
    default:
      return {5, 10, 15, SmallFloat::kIeee};
  }
}

// f8e8m0fnu is a bare exponent: it has no sign, mantissa or zero.
constexpr int kE8M0Bias = 127;
constexpr uint32_t kE8M0Nan = 255;

std::optional<uint32_t> EncodeE8M0(double number) {
  if (std::isnan(number)) return kE8M0Nan;
  if (number <= 0 || std::isinf(number)) return std::nullopt;
  const int exponent = std::ilogb(number);
  const int code = exponent + kE8M0Bias + (std::ldexp(number, -exponent) >= 1.5 ? 1 : 0);
  if (code >= static_cast<int>(kE8M0Nan)) return std::nullopt;
  return std::max(code, 0);
}

double Widen(float number) {
  char text[32];
  double wide = number;
  std::from_chars(text, std::to_chars(text, text + sizeof text, number).ptr, wide);
  return static_cast<float>(wide) == number ? wide : number;
}

std::optional<uint64_t> Encode(ElementType type, double number) {
  if (type == ElementType::kF64) return std::bit_cast<uint64_t>(number);
  if (type == ElementType::kF32) return std::bit_cast<uint32_t>(static_cast<float>(number));
  if (type == ElementType::kF8E8M0FNU) return EncodeE8M0(number);
  if (KindOf(type) == ElementKind::kFloat) return FormatOf(type).Encode(number);

  const int bits = BitWidth(type);
  const double lowest = KindOf(type) == ElementKind::kSigned ? -std::ldexp(1, bits - 1) : 0;
  if (number != std::trunc(number) || number < lowest || number >= lowest + std::ldexp(1, bits)) {
    return std::nullopt;
  }
  if (number >= 0) return static_cast<uint64_t>(number);
  return static_cast<uint64_t>(static_cast<int64_t>(number)) & (~uint64_t{0} >> (64 - bits));
}

}  // namespace

ElementType ComponentType(ElementType type) {
  if (type == ElementType::kC64) return ElementType::kF32;
  return type == ElementType::kC128 ? ElementType::kF64 : type;
}

double LoadElement(ElementType type, const std::byte* element) {
  uint64_t code = 0;
  std::memcpy(&code, element, ByteWidth(type));
  if (type == ElementType::kPred) return code != 0 ? 1 : 0;
  if (type == ElementType::kF64) return std::bit_cast<double>(code);
  if (type == ElementType::kF32) return Widen(std::bit_cast<float>(static_cast<uint32_t>(code)));
  if (type == ElementType::kF8E8M0FNU) {
    return code == kE8M0Nan ? kNan : std::ldexp(1, static_cast<int>(code) - kE8M0Bias);
  }
  const int unused = 64 - BitWidth(type);
  code <<= unused;
  if (KindOf(type) == ElementKind::kSigned) {
    return static_cast<double>(static_cast<int64_t>(code) >> unused);
  }
  code >>= unused;
  if (KindOf(type) == ElementKind::kUnsigned) return static_cast<double>(code);
  return FormatOf(type).Decode(static_cast<uint32_t>(code));
}

absl::Status StoreElement(ElementType type, double number, std::byte* element) {
  const std::optional<uint64_t> code = Encode(type, number);
  if (!code) {
    return absl::InvalidArgumentError(absl::StrCat(number, " does not fit ", NameOf(type)));
  }
  if (KindOf(type) != ElementKind::kFloat && std::abs(number) >= 0x1p53) {
    return absl::InvalidArgumentError(absl::StrCat(
        number, " may have been rounded on its way; give large integers in ints or uints"));
  }
  std::memcpy(element, &*code, ByteWidth(type));
  return absl::OkStatus();
}

}  // namespace yonder::wire
