#include "proto/wire.h"

#include <cmath>
#include <cstring>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/elements.h"

namespace yonder::wire {
namespace {

using enum ElementType;
using testing::HasSubstr;

uint64_t CodeOf(ElementType type, double number) {
  uint64_t code = 0;
  EXPECT_TRUE(StoreElement(type, number, reinterpret_cast<std::byte*>(&code)).ok()) << number;
  return code;
}

TEST(ElementsTest, EveryNarrowCodeSurvivesARoundTrip) {
  for (int number = 0; number <= v1::ElementType_MAX; ++number) {
    const auto type = static_cast<ElementType>(number);
    EXPECT_EQ(KindOf(type) != ElementKind::kInvalid,
              number != 0 && v1::ElementType_IsValid(number));
    if (BitWidth(type) == 0 || BitWidth(type) > 16) continue;
    for (uint64_t code = 0; code < uint64_t{1} << BitWidth(type); ++code) {
      const double value = LoadElement(type, reinterpret_cast<const std::byte*>(&code));
      if (!std::isnan(value)) {
        ASSERT_EQ(CodeOf(type, value), code) << NameOf(type) << " " << value;
      }
    }
  }
}

TEST(ElementsTest, KnownValuesHaveTheirCodes) {
  EXPECT_EQ(CodeOf(kF16, 65504), 0x7bff);
  EXPECT_EQ(CodeOf(kF16, 65520), 0x7c00);
  EXPECT_EQ(CodeOf(kF16, 0x1p-24), 1);
  EXPECT_EQ(CodeOf(kBF16, 1 + 0x1p-8), 0x3f80);  // Ties go to even.
  EXPECT_EQ(CodeOf(kBF16, 1 + 0x3p-8), 0x3f82);
  EXPECT_EQ(CodeOf(kF8E4M3FN, 448), 0x7e);
  EXPECT_EQ(CodeOf(kF8E4M3FNUZ, 240), 0x7f);
  EXPECT_EQ(CodeOf(kF8E4M3FNUZ, -0.0), 0);
  EXPECT_EQ(CodeOf(kF8E5M2, -HUGE_VAL), 0xfc);
  EXPECT_EQ(CodeOf(kF4E2M1FN, -6), 0xf);
  EXPECT_EQ(CodeOf(kF8E8M0FNU, 1), 127);
  EXPECT_EQ(CodeOf(kS4, -1), 0xf);
}

TEST(ElementsTest, NumbersWithNoCodeAreRefused) {
  std::byte element[8];
  for (const auto& [type, number] :
       std::initializer_list<std::pair<ElementType, double>>{{kU8, 256},
                                                             {kU8, -1},
                                                             {kS32, 0.5},
                                                             {kS32, NAN},
                                                             {kS64, 0x1p63},
                                                             {kPred, 2},
                                                             {kF8E4M3FN, 1000},
                                                             {kF4E2M1FN, NAN}}) {
    EXPECT_THAT(StoreElement(type, number, element).message(), HasSubstr("does not fit")) << number;
  }
}

TEST(WireTest, ReadableTensorsKeepEveryBit) {
  const float floats[] = {0.1F, -3e38F, 1e-45F, INFINITY};
  const int64_t ints[] = {INT64_MIN, INT64_MAX};
  for (const auto& [shape, bytes] : {std::pair(Shape{kC64, {2}}, std::as_bytes(std::span(floats))),
                                     std::pair(Shape{kS64, {2}}, std::as_bytes(std::span(ints)))}) {
    v1::Tensor tensor;
    EncodeElements(shape.type, bytes, /*readable=*/true, &tensor);
    EXPECT_EQ(tensor.data(), "");
    if (shape.type == kC64) {
      EXPECT_EQ(tensor.values(0), 0.1);
    }
    std::byte decoded[16];
    ASSERT_TRUE(DecodeElements(tensor, shape, decoded).ok());
    EXPECT_EQ(AsText(decoded), AsText(bytes));
  }
}

TEST(WireTest, AnEmptyShapeMayNotOverflowEither) {
  EXPECT_THAT((Shape{kF32, {0, INT64_MAX}}.Validate().message()), HasSubstr("overflows"));
  EXPECT_TRUE((Shape{kF32, {0, 5}}.Validate().ok()));
}

TEST(WireTest, TextIsMadeValidAndShort) {
  EXPECT_EQ(Presentable("caf\xc3\xa9 \xff\xc3"), "caf\xc3\xa9 ??");
  EXPECT_EQ(Presentable("begin" + std::string(100, '-') + "end", 19), "begin---- [...] end");
}

}  // namespace
}  // namespace yonder::wire
