#ifndef YONDER_DEVICE_XLA_PLUGIN_CALLBACKS_H_
#define YONDER_DEVICE_XLA_PLUGIN_CALLBACKS_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "device/backend.h"
#include "device/xla/host_transfer.h"
#include "device/xla/plugin/plugin.h"
#include "yonder/v1/program.pb.h"

namespace yonder::device {

// Whether the plugin is known to keep its callbacks in the program's order, and to stop the program
// when one fails. PJRT promises neither, and has no way to ask.
bool HasStrictCallbacks(const Plugin& plugin);

// One launch's PJRT send and recv callbacks, which lead to its HostLink. Each blocks the plugin's
// thread until the host has taken or given the value.
//
// A plugin may ignore a send's error, and a recv cannot report one, so the first failure is kept
// here. After it nothing reaches the host, and recvs get zeros so that the program can end. This
// must outlive the execution, and be owned by a shared_ptr. Thread-safe.
class Callbacks : public std::enable_shared_from_this<Callbacks> {
 public:
  // The ids are as in `PluginCode`.
  Callbacks(std::shared_ptr<const Plugin> plugin, const v1::ProgramDescription& description,
            int64_t first_channel_id, std::span<const int> devices, HostLink* host);

  // Points the options at the callbacks.
  void Install(PJRT_ExecuteOptions& options);

  // Waits for the transfers in progress, and then never uses the HostLink again. Returns the first
  // failure.
  absl::Status Close();

 private:
  // One transfer op on one device.
  struct Endpoint {
    Callbacks* owner;
    HostLink::Site site;
    Shape shape;
    std::vector<std::byte> pieces;  // Of a send that arrives in several chunks.
  };

  static PJRT_Error* OnSend(PJRT_Chunk* chunk, PJRT_CallbackError* make_error, size_t total,
                            bool done, void* endpoint);
  static void OnRecv(PJRT_CopyToDeviceStream* stream, void* endpoint);

  absl::Status Send(Endpoint& endpoint, std::span<std::byte> chunk, bool done);
  absl::Status Recv(const Endpoint& endpoint, PJRT_CopyToDeviceStream* stream);
  absl::Status Transfer(TransferKind kind, const Endpoint& endpoint, std::span<std::byte> value);
  // Returns `status`.
  absl::Status Note(absl::Status status);

  const std::shared_ptr<const Plugin> plugin_;
  std::deque<Endpoint> endpoints_;
  // Device-major, and pointers to each device's part.
  std::vector<PJRT_SendCallbackInfo> sends_;
  std::vector<PJRT_RecvCallbackInfo> recvs_;
  std::vector<PJRT_SendCallbackInfo*> send_lists_;
  std::vector<PJRT_RecvCallbackInfo*> recv_lists_;
  std::atomic<int> failed_recvs_ = 0;

  std::mutex mutex_;
  std::condition_variable idle_;
  HostLink* host_;  // Null once closed.
  int in_progress_ = 0;
  absl::Status failure_;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_CALLBACKS_H_
