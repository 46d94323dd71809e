#include "yonder/dlpack.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "yonder/status_macros.h"

namespace yonder {
namespace {

using enum ElementType;

constexpr std::pair<ElementType, DLDataTypeCode> kCodes[] = {
    {kPred, kDLBool},
    {kS1, kDLInt},
    {kS2, kDLInt},
    {kS4, kDLInt},
    {kS8, kDLInt},
    {kS16, kDLInt},
    {kS32, kDLInt},
    {kS64, kDLInt},
    {kU1, kDLUInt},
    {kU2, kDLUInt},
    {kU4, kDLUInt},
    {kU8, kDLUInt},
    {kU16, kDLUInt},
    {kU32, kDLUInt},
    {kU64, kDLUInt},
    {kF4E2M1FN, kDLFloat4_e2m1fn},
    {kF8E3M4, kDLFloat8_e3m4},
    {kF8E4M3, kDLFloat8_e4m3},
    {kF8E4M3FN, kDLFloat8_e4m3fn},
    {kF8E4M3FNUZ, kDLFloat8_e4m3fnuz},
    {kF8E4M3B11FNUZ, kDLFloat8_e4m3b11fnuz},
    {kF8E5M2, kDLFloat8_e5m2},
    {kF8E5M2FNUZ, kDLFloat8_e5m2fnuz},
    {kF8E8M0FNU, kDLFloat8_e8m0fnu},
    {kBF16, kDLBfloat},
    {kF16, kDLFloat},
    {kF32, kDLFloat},
    {kF64, kDLFloat},
    {kC64, kDLComplex},
    {kC128, kDLComplex},
};

uint8_t BitsOf(ElementType type) { return type == kPred ? 8 : BitWidth(type); }

absl::StatusOr<ElementType> TypeOf(DLDataType dtype, bool padded) {
  for (const auto& [type, code] : kCodes) {
    if (dtype.code != code || dtype.bits != BitsOf(type) || dtype.lanes != 1) continue;
    if (dtype.bits >= 8 || padded) return type;
    return absl::UnimplementedError(absl::StrCat("the DLPack tensor packs its ", NameOf(type),
                                                 " elements; pad each of them to a byte"));
  }
  return absl::InvalidArgumentError(absl::StrCat("XLA has no type for DLPack's code ", dtype.code,
                                                 " with ", dtype.bits, " bits and ", dtype.lanes,
                                                 " lanes"));
}

absl::StatusOr<Tensor> Import(const DLTensor& source, bool padded,
                              std::shared_ptr<const void> owner) {
  const DLDeviceType device = source.device.device_type;
  if (device != kDLCPU && device != kDLCUDAHost && device != kDLROCMHost) {
    return absl::InvalidArgumentError(absl::StrCat("the DLPack tensor is on a device of type ",
                                                   static_cast<int>(device),
                                                   "; copy it to host memory first"));
  }
  if (source.ndim < 0 || (source.ndim > 0 && source.shape == nullptr)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the DLPack tensor has no shape for its ", source.ndim, " dimensions"));
  }
  YONDER_ASSIGN_OR_RETURN(const ElementType type, TypeOf(source.dtype, padded));
  const Shape shape{type, Dims(source.shape, source.shape + source.ndim)};
  YONDER_RETURN_IF_ERROR(shape.Validate());
  if (shape.element_count() == 0) return Tensor::FromBytes(shape, {});
  if (source.data == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("the DLPack tensor ", shape, " has no data"));
  }

  const auto width = static_cast<int64_t>(ByteWidth(type));
  Dims byte_strides(source.ndim);
  bool dense = true;
  int64_t dense_stride = 1;
  for (int axis = source.ndim - 1; axis >= 0; --axis) {
    // The stride of a dimension of one is never used, and producers put anything there.
    const bool given = source.strides != nullptr && shape.dims[axis] > 1;
    const int64_t stride = given ? source.strides[axis] : dense_stride;
    if (__builtin_mul_overflow(stride, width, &byte_strides[axis])) {
      return absl::InvalidArgumentError(absl::StrCat("the DLPack stride ", stride, " overflows"));
    }
    dense = dense && stride == dense_stride;
    dense_stride *= shape.dims[axis];
  }
  const std::byte* first = static_cast<const std::byte*>(source.data) + source.byte_offset;
  const bool aligned = reinterpret_cast<uintptr_t>(first) % width == 0;
  if (dense && aligned) return Tensor::Borrow(shape, {first, shape.byte_size()}, std::move(owner));
  return Tensor::FromStrided(shape, first, byte_strides);
}

template <typename Managed>
absl::StatusOr<std::unique_ptr<Managed, DLPackDeleter>> Export(Tensor tensor) {
  const ElementType type = tensor.shape().type;
  const auto* entry =
      std::ranges::find(kCodes, type, &std::pair<ElementType, DLDataTypeCode>::first);
  if (entry == std::end(kCodes)) {
    return absl::InvalidArgumentError(absl::StrCat("DLPack has no type for a ", NameOf(type)));
  }

  struct Context {
    Tensor tensor;
    Dims dims = tensor.shape().dims;
    Dims strides = Dims(dims.size(), 1);
    Managed managed = {};  // NOLINT(bugprone-invalid-enum-default-initialization): set below.
  };
  auto* context = new Context{std::move(tensor)};
  for (size_t axis = context->dims.size(); axis-- > 1;) {
    context->strides[axis - 1] = context->strides[axis] * context->dims[axis];
  }
  Managed& managed = context->managed;
  managed.manager_ctx = context;
  managed.deleter = [](Managed* self) { delete static_cast<Context*>(self->manager_ctx); };
  managed.dl_tensor = {
      .data = const_cast<std::byte*>(context->tensor.bytes().data()),
      .device = {kDLCPU, 0},
      .ndim = static_cast<int32_t>(context->dims.size()),
      .dtype = {static_cast<uint8_t>(entry->second), BitsOf(type), 1},
      .shape = context->dims.data(),
      .strides = context->strides.data(),
  };
  return std::unique_ptr<Managed, DLPackDeleter>(&managed);
}

}  // namespace

absl::StatusOr<Tensor> FromDLPack(DLPackTensor source) {
  if (source == nullptr) return absl::InvalidArgumentError("the DLPack tensor is null");
  if (source->version.major != DLPACK_MAJOR_VERSION) {
    return absl::UnimplementedError(absl::StrCat("the tensor is of DLPack ", source->version.major,
                                                 ", and only version ", DLPACK_MAJOR_VERSION,
                                                 " is known"));
  }
  const bool padded = (source->flags & DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED) != 0;
  const DLTensor& tensor = source->dl_tensor;
  return Import(tensor, padded, std::move(source));
}

absl::StatusOr<Tensor> FromDLPack(UnversionedDLPackTensor source) {
  if (source == nullptr) return absl::InvalidArgumentError("the DLPack tensor is null");
  const DLTensor& tensor = source->dl_tensor;
  return Import(tensor, /*padded=*/false, std::move(source));
}

absl::StatusOr<DLPackTensor> ToDLPack(Tensor tensor) {
  YONDER_ASSIGN_OR_RETURN(auto managed, Export<DLManagedTensorVersioned>(std::move(tensor)));
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  if (managed->dl_tensor.dtype.bits < 8)
    managed->flags |= DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED;
  return managed;
}

absl::StatusOr<UnversionedDLPackTensor> ToUnversionedDLPack(Tensor tensor) {
  const ElementType type = tensor.shape().type;
  YONDER_ASSIGN_OR_RETURN(auto managed, Export<DLManagedTensor>(std::move(tensor)));
  if (BitsOf(type) < 8) {
    return absl::UnimplementedError(absl::StrCat(
        "unversioned DLPack cannot say that ", NameOf(type), " elements are padded; use ToDLPack"));
  }
  return managed;
}

}  // namespace yonder
