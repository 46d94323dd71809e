// C entry points for tests that compare these formats with NumPy through ctypes. A failure returns
// null, and LastError describes it.

#include <string>

#include "yonder/dlpack.h"
#include "yonder/npy.h"

namespace yonder {
namespace {

std::string last_error;

DLManagedTensorVersioned* Export(const absl::StatusOr<Tensor>& tensor) {
  absl::StatusOr<DLPackTensor> exported = tensor.ok() ? ToDLPack(*tensor) : tensor.status();
  if (exported.ok()) return exported->release();
  last_error = exported.status().ToString();
  return nullptr;
}

}  // namespace

extern "C" {

const char* LastError() { return last_error.c_str(); }

DLManagedTensorVersioned* ThroughTensor(DLManagedTensorVersioned* source) {
  return Export(FromDLPack(DLPackTensor(source)));
}

DLManagedTensor* ThroughTensorUnversioned(DLManagedTensor* source) {
  const absl::StatusOr<Tensor> tensor = FromDLPack(UnversionedDLPackTensor(source));
  auto exported = tensor.ok() ? ToUnversionedDLPack(*tensor) : tensor.status();
  if (exported.ok()) return exported->release();
  last_error = exported.status().ToString();
  return nullptr;
}

DLManagedTensorVersioned* Load(const char* path) { return Export(ReadNpy(path)); }

}  // extern "C"

}  // namespace yonder
