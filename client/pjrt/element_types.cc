#include "client/pjrt/element_types.h"

#include "absl/strings/str_cat.h"

namespace yonder::pjrt {
namespace {

struct Names {
  ElementType type = ElementType::kInvalid;
  PJRT_Buffer_Type pjrt = PJRT_Buffer_Type_INVALID;
  std::string_view mlir;
};

// The commonest come first.
constexpr Names kNames[] = {
    {ElementType::kF32, PJRT_Buffer_Type_F32, "f32"},
    {ElementType::kS32, PJRT_Buffer_Type_S32, "i32"},
    {ElementType::kPred, PJRT_Buffer_Type_PRED, "i1"},
    {ElementType::kS2, PJRT_Buffer_Type_S2, "i2"},
    {ElementType::kS4, PJRT_Buffer_Type_S4, "i4"},
    {ElementType::kS8, PJRT_Buffer_Type_S8, "i8"},
    {ElementType::kS16, PJRT_Buffer_Type_S16, "i16"},
    {ElementType::kS64, PJRT_Buffer_Type_S64, "i64"},
    {ElementType::kU2, PJRT_Buffer_Type_U2, "ui2"},
    {ElementType::kU4, PJRT_Buffer_Type_U4, "ui4"},
    {ElementType::kU8, PJRT_Buffer_Type_U8, "ui8"},
    {ElementType::kU16, PJRT_Buffer_Type_U16, "ui16"},
    {ElementType::kU32, PJRT_Buffer_Type_U32, "ui32"},
    {ElementType::kU64, PJRT_Buffer_Type_U64, "ui64"},
    {ElementType::kF4E2M1FN, PJRT_Buffer_Type_F4E2M1FN, "f4E2M1FN"},
    {ElementType::kF8E3M4, PJRT_Buffer_Type_F8E3M4, "f8E3M4"},
    {ElementType::kF8E4M3, PJRT_Buffer_Type_F8E4M3, "f8E4M3"},
    {ElementType::kF8E4M3FN, PJRT_Buffer_Type_F8E4M3FN, "f8E4M3FN"},
    {ElementType::kF8E4M3FNUZ, PJRT_Buffer_Type_F8E4M3FNUZ, "f8E4M3FNUZ"},
    {ElementType::kF8E4M3B11FNUZ, PJRT_Buffer_Type_F8E4M3B11FNUZ, "f8E4M3B11FNUZ"},
    {ElementType::kF8E5M2, PJRT_Buffer_Type_F8E5M2, "f8E5M2"},
    {ElementType::kF8E5M2FNUZ, PJRT_Buffer_Type_F8E5M2FNUZ, "f8E5M2FNUZ"},
    {ElementType::kF8E8M0FNU, PJRT_Buffer_Type_F8E8M0FNU, "f8E8M0FNU"},
    {ElementType::kBF16, PJRT_Buffer_Type_BF16, "bf16"},
    {ElementType::kF16, PJRT_Buffer_Type_F16, "f16"},
    {ElementType::kF64, PJRT_Buffer_Type_F64, "f64"},
    {ElementType::kC64, PJRT_Buffer_Type_C64, "complex<f32>"},
    {ElementType::kC128, PJRT_Buffer_Type_C128, "complex<f64>"},
    {ElementType::kToken, PJRT_Buffer_Type_TOKEN, "!stablehlo.token"},
};

Names NamesOf(ElementType type) {
  for (const Names& names : kNames) {
    if (names.type == type) return names;
  }
  return {};
}

}  // namespace

absl::StatusOr<ElementType> FromPjrt(PJRT_Buffer_Type type) {
  for (const Names& names : kNames) {
    if (names.pjrt == type) return names.type;
  }
  return absl::UnimplementedError(
      absl::StrCat("Yonder does not support PJRT's element type ", static_cast<int>(type)));
}

PJRT_Buffer_Type ToPjrt(ElementType type) { return NamesOf(type).pjrt; }

std::string_view MlirName(ElementType type) { return NamesOf(type).mlir; }

}  // namespace yonder::pjrt
