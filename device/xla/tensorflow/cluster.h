// The rules that take a cluster's description to an executable's, whatever the source.
#ifndef YONDER_DEVICE_XLA_TENSORFLOW_CLUSTER_H_
#define YONDER_DEVICE_XLA_TENSORFLOW_CLUSTER_H_

#include <optional>

#include "absl/status/statusor.h"
#include "device/artifact.pb.h"

namespace xla {
class ShapeProto;
}

namespace yonder::device {

// Marks the constants that the job's options name, and gives the signature to compile for: the
// job's, or the one that the source fixes. Then the parameters have that signature's shapes, and
// every constant has its data. Gives nothing if the job ends with the cluster's description.
absl::StatusOr<std::optional<v1::Signature>> BindSignature(const CompileJob& job,
                                                           v1::ProgramDescription& description);

// Sets the shapes of the description's results, and then of its updates, from the entry's tuple.
absl::Status BindOutputs(const xla::ShapeProto& tuple, v1::ProgramDescription& description);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_TENSORFLOW_CLUSTER_H_
