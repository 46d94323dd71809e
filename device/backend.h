// The seam between the device's scheduling and whatever compiles and executes.
//
// A backend knows nothing of sessions, streams or limits. It is called only with valid shapes and
// with values that are ready, and every call has finished its work when it returns. All of it is
// thread-safe.
#ifndef YONDER_DEVICE_BACKEND_H_
#define YONDER_DEVICE_BACKEND_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "device/artifact.pb.h"
#include "device/cancellation.h"
#include "yonder/shape.h"
#include "yonder/v1/monitor.pb.h"

namespace yonder::device {

// A value's bytes on the host, in the wire's layout.
struct HostView {
  std::span<const std::byte> bytes;
  // Holds `bytes`, unless they are the Memory's own.
  std::shared_ptr<const void> owner;
};

// An initialised value in a device's memory.
class Memory {
 public:
  virtual ~Memory() = default;

  // With the real sizes of bounded dimensions.
  virtual const Shape& shape() const = 0;
  // With any padding.
  virtual Shape on_device_shape() const = 0;
  virtual uint64_t on_device_bytes() const = 0;

  // The view is valid while this Memory lives and is not donated.
  virtual absl::StatusOr<HostView> View() const = 0;
};

// A value on its way to a device. Where the device's memory is the host's, `bytes` is that memory.
class Staging {
 public:
  virtual ~Staging() = default;

  // Uninitialised, in the wire's layout. The caller writes all of it before Finish.
  virtual std::span<std::byte> bytes() = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> Finish() = 0;
};

// The host's side of one launch's sends and recvs.
//
// Neither call blocks. `done` runs exactly once: inside the call if nothing has to be waited for,
// and otherwise on any thread, a network thread included, so it must not block or resume the
// program itself. The bytes must stay valid until then. An error from `done` fails the launch, and
// cancelling the launch ends every pending transfer with one. Transfers are numbered in the order
// of the calls.
class HostLink {
 public:
  struct Site {
    int device = 0;   // The device's id.
    int channel = 0;  // An index into the description's channels.
    int operand = 0;  // An index into that channel's shapes.
  };
  using Done = absl::AnyInvocable<void(absl::Status) &&>;

  virtual void Send(Site site, std::span<const std::byte> value, Done done) = 0;
  virtual void Recv(Site site, std::span<std::byte> value, Done done) = 0;

 protected:
  ~HostLink() = default;
};

// One launch's input.
struct RunRequest {
  struct Argument {
    // Null for a token, and for a resource with no value.
    Memory* memory = nullptr;
    // Set only for an aliased parameter whose Memory nothing else uses. The Memory is then good
    // only for destruction, whatever the outcome. Any other argument is left as it was.
    bool donate = false;
  };

  // The description's devices; if it has none, any one device.
  std::span<const int> devices;
  // For each device in turn, one per described parameter, constants included. Each has the
  // parameter's shape and is on that device. A Memory may appear more than once.
  std::span<const Argument> arguments;
  // Null if the program has no channels.
  HostLink* host = nullptr;
  // Never null.
  const Cancellation* cancellation = nullptr;
  // If not null, a backend sets this while the launch waits for its devices. One that fails there
  // leaves it set, and has touched no argument, donated or not.
  std::atomic<bool>* waits_for_device = nullptr;
};

// For each device in turn, the results and then the resource updates. A token is null.
using Outputs = std::vector<std::unique_ptr<Memory>>;

// A loaded program. Any number of launches may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;

  // Whether the program's structure shows that a run takes microseconds and never waits, so that
  // it costs less to run it on the calling thread, whichever that is, than to wake another.
  virtual bool brief() const = 0;

  // Unless `brief`, runs on one of the daemon's own threads, which it may block. Once it has
  // returned, no transfer is pending and the request is not used again.
  virtual absl::StatusOr<Outputs> Run(const RunRequest& request) const = 0;
};

struct BackendInfo {
  // Ids count from 0.
  std::vector<v1::Device> devices;
  v1::Capabilities capabilities;
  // For people.
  std::string version;
  // Differs whenever an Artifact from one backend might be wrong for another: it covers the
  // compiler's version and flags, and the hardware's features.
  std::string cache_tag;
  // The devices' memory is the host's, so Stage, Finish, View and Copy never wait for a device.
  bool host_memory = false;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;

  // `shape` is not a token's.
  virtual absl::StatusOr<std::unique_ptr<Staging>> Stage(int device, const Shape& shape) = 0;
  virtual absl::StatusOr<std::unique_ptr<Memory>> Copy(const Memory& source, int device) = 0;

  // Takes anything that a client may send, and answers with an error that names the cause. The
  // job's devices exist and are distinct, and its signature's shapes are valid, with constants in
  // `data`. Returns soon after a cancellation. Any number of calls may be in progress.
  virtual absl::StatusOr<Artifact> Compile(const CompileJob& job, std::string_view source,
                                           const Cancellation& cancellation) = 0;

  // Takes only what Compile returned, as compiled, under the same cache tag.
  virtual absl::StatusOr<std::unique_ptr<Executable>> Load(const Artifact& artifact) = 0;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_BACKEND_H_
