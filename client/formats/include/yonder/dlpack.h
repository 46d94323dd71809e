// Exchanges tensors in host memory with NumPy, PyTorch, JAX and others, through DLPack.
#ifndef YONDER_DLPACK_H_
#define YONDER_DLPACK_H_

#include <dlpack/dlpack.h>

#include <memory>

#include "absl/status/statusor.h"
#include "yonder/tensor.h"

namespace yonder {

struct DLPackDeleter {
  template <typename Managed>
  void operator()(Managed* managed) const {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }
};

// These own a DLPack tensor. Call release() to hand one to a consumer.
using DLPackTensor = std::unique_ptr<DLManagedTensorVersioned, DLPackDeleter>;
using UnversionedDLPackTensor = std::unique_ptr<DLManagedTensor, DLPackDeleter>;

// Dense, row-major, aligned elements are not copied: they must not change until the deleter is
// called, which happens, on any thread, when the tensor and its transfers are gone. Others are
// gathered. Types narrower than a byte must be padded to one.
absl::StatusOr<Tensor> FromDLPack(DLPackTensor source);
absl::StatusOr<Tensor> FromDLPack(UnversionedDLPackTensor source);

// Shares the tensor's memory, marked as read-only. Fails for a token.
absl::StatusOr<DLPackTensor> ToDLPack(Tensor tensor);
// For consumers from before DLPack 1.0. This form has no flags, so the consumer must know not to
// write, and types narrower than a byte are refused.
absl::StatusOr<UnversionedDLPackTensor> ToUnversionedDLPack(Tensor tensor);

}  // namespace yonder

#endif  // YONDER_DLPACK_H_
