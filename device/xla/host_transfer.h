// Host transfers as the CPU backend's programs make them: one value at a time, and blocking.
#ifndef YONDER_DEVICE_XLA_HOST_TRANSFER_H_
#define YONDER_DEVICE_XLA_HOST_TRANSFER_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "device/backend.h"
#include "proto/spin.h"

namespace yonder::device {

// The custom calls that stand for one operand of a send, `(value, token) -> token`, and of a recv,
// `(token) -> (value, token)`. Their opaque string is from EncodeSite.
inline constexpr char kSendTarget[] = "yonder.send";
inline constexpr char kRecvTarget[] = "yonder.recv";

inline std::string EncodeSite(int channel, int operand) {
  return absl::StrCat(channel, "/", operand);
}

// Leaves the device at zero.
inline absl::StatusOr<HostLink::Site> DecodeSite(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(text, '/');
  HostLink::Site site;
  if (absl::SimpleAtoi(parts.first, &site.channel) &&
      absl::SimpleAtoi(parts.second, &site.operand)) {
    return site;
  }
  return absl::InternalError(absl::StrCat("\"", text, "\" names no host transfer"));
}

enum class TransferKind { kSend, kRecv };

inline absl::Status TransferAndWait(HostLink& host, TransferKind kind, HostLink::Site site,
                                    std::span<std::byte> value) {
  struct {
    std::mutex mutex;
    std::condition_variable ended;
    absl::Status status;
    std::atomic<bool> has_ended = false;
  } state;
  const auto done = [&state](absl::Status status) {
    // Notifying under the lock keeps `state` alive until that is over.
    const std::lock_guard lock(state.mutex);
    state.status = std::move(status);
    state.has_ended = true;
    state.ended.notify_one();
  };
  if (kind == TransferKind::kSend) {
    host.Send(site, value, done);
  } else {
    host.Recv(site, value, done);
  }
  const auto has_ended = [&] { return state.has_ended.load(); };
  SpinBriefly(has_ended);
  std::unique_lock lock(state.mutex);
  state.ended.wait(lock, has_ended);
  return std::move(state.status);
}

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_HOST_TRANSFER_H_
