// Turns the programs that need TensorFlow's compiler into HLO: its functions, its single ops, and
// StableHLO whose shapes or platform are left open. This header includes none of XLA's.
#ifndef YONDER_DEVICE_XLA_TENSORFLOW_LOWERING_H_
#define YONDER_DEVICE_XLA_TENSORFLOW_LOWERING_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "device/artifact.pb.h"

namespace yonder::device {

struct Lowered {
  // Has the name, parameters, results and updates. A resource that is not initialised is a
  // parameter with no shape.
  v1::ProgramDescription description;

  // A serialized `xla.HloModuleProto`, not yet checked. Empty if `description` is a cluster's.
  //
  // Its entry takes one array or token for each described parameter that has a shape, constants
  // included, and returns a flat tuple of the results and then the updates. It carries the aliases
  // for `alias_updates`, but not those of the job's options. Host transfers are ordinary sends and
  // recvs with frontend attributes.
  std::string module;
};

// Whether the job is one for Lower: an op, a TensorFlow function, or StableHLO whose `@main` has
// dimensions or a platform left open. Takes any source, and is cheap for all that cannot be one.
bool NeedsLowering(const CompileJob& job, std::string_view source);

// Gives a cluster's description if that is the job's goal, or if neither the job nor the source
// fixes a signature; otherwise a module too.
//
// TensorFlow aborts on some programs, so only a worker may call this. Not thread-safe.
absl::StatusOr<Lowered> Lower(const CompileJob& job, std::string_view source);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_TENSORFLOW_LOWERING_H_
