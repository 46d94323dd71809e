// Tensors in NumPy's .npy format.
//
// Formats 1 to 3 are read, in either byte order and in C or Fortran order. NumPy has no name for
// bf16, the 8-bit floats and the types narrower than a byte, and saves them as "void": bytes of no
// stated type. WriteNpy does so too, but names the type in a comment that NumPy ignores. A void
// file without that comment is read as `void_type`, and refused if that is absent or cannot be
// right.
#ifndef YONDER_NPY_H_
#define YONDER_NPY_H_

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "yonder/tensor.h"

namespace yonder {

// Reads a file or a pipe straight into the tensor's memory. Errors name the path. A void file
// whose type is not known is FAILED_PRECONDITION, and a malformed one is INVALID_ARGUMENT.
absl::StatusOr<Tensor> ReadNpy(const std::filesystem::path& path,
                               std::optional<ElementType> void_type = {});

// The same for a file's contents, which may be untrusted. The tensor does not refer to them.
absl::StatusOr<Tensor> ParseNpy(std::span<const std::byte> contents,
                                std::optional<ElementType> void_type = {});

// Replaces the file in one step: after a failure, it is as it was. A token cannot be written.
absl::Status WriteNpy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace yonder

#endif  // YONDER_NPY_H_
