// Ownership and malformed input. tests/cli_formats_test.py compares values with NumPy's.

#include "yonder/dlpack.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

namespace yonder {
namespace {

using ::testing::HasSubstr;

// Produces s32[2], and counts the calls of its deleter.
struct Producer {
  DLPackTensor Give() { return DLPackTensor(&managed); }

  int32_t values[3] = {1, 2, 3};
  int64_t dim = 2;
  int64_t stride = 1;
  int deleted = 0;
  DLManagedTensorVersioned managed = {
      .version = {DLPACK_MAJOR_VERSION, 0},
      .manager_ctx = &deleted,
      .deleter = [](DLManagedTensorVersioned* self) { ++*static_cast<int*>(self->manager_ctx); },
      .dl_tensor = {values, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &dim, &stride, 0},
  };
};

TEST(DLPack, HoldsDenseMemoryUntilTheTensorIsGone) {
  Producer producer;
  producer.managed.dl_tensor.byte_offset = sizeof(int32_t);
  producer.managed.dl_tensor.strides = nullptr;
  {
    const Tensor tensor = FromDLPack(producer.Give()).value();
    EXPECT_EQ(tensor, Vector<int32_t>({2, 3}));
    EXPECT_EQ(producer.deleted, 0);
  }
  EXPECT_EQ(producer.deleted, 1);
}

TEST(DLPack, ReleasesStridedMemoryOnceItIsGathered) {
  Producer producer;
  producer.stride = 2;
  const Tensor tensor = FromDLPack(producer.Give()).value();
  EXPECT_EQ(producer.deleted, 1);
  EXPECT_EQ(tensor, Vector<int32_t>({1, 3}));
}

TEST(DLPack, RefusesWhatItCannotReadAndStillReleasesIt) {
  const auto error_after = [](void (*change)(Producer&)) {
    Producer producer;
    change(producer);
    const absl::Status status = FromDLPack(producer.Give()).status();
    EXPECT_EQ(producer.deleted, 1) << status;
    return std::string(status.message());
  };
  EXPECT_THAT(error_after([](Producer& p) { p.managed.version.major = 2; }), HasSubstr("DLPack 2"));
  EXPECT_THAT(error_after([](Producer& p) { p.managed.dl_tensor.device = {kDLCUDA, 0}; }),
              HasSubstr("host memory"));
  EXPECT_THAT(error_after([](Producer& p) { p.managed.dl_tensor.dtype.lanes = 4; }),
              HasSubstr("4 lanes"));
  EXPECT_THAT(error_after([](Producer& p) { p.managed.dl_tensor.dtype.bits = 4; }),
              HasSubstr("packs its s4"));
  EXPECT_THAT(error_after([](Producer& p) { p.managed.dl_tensor.data = nullptr; }),
              HasSubstr("no data"));
  EXPECT_THAT(error_after([](Producer& p) { p.dim = -2; }), HasSubstr("negative"));
  EXPECT_THAT(error_after([](Producer& p) { p.stride = INT64_MAX; }), HasSubstr("overflows"));
}

TEST(DLPack, EveryTypeComesBackInTheSameMemory) {
  for (int number = 0; number < 64; ++number) {
    const Shape shape{static_cast<ElementType>(number), {2, 3}};
    if (!shape.Validate().ok()) continue;
    const Tensor tensor =
        Tensor::FromBytes(shape, std::vector<std::byte>(shape.byte_size())).value();
    const Tensor back = FromDLPack(ToDLPack(tensor).value()).value();
    EXPECT_EQ(back.shape(), shape);
    EXPECT_EQ(back.bytes().data(), tensor.bytes().data());
  }
  EXPECT_FALSE(ToDLPack(Tensor()).ok());
}

}  // namespace
}  // namespace yonder
