// The Compile RPC: from a program's chunks to a handle.
#ifndef YONDER_DEVICE_REGISTRATION_H_
#define YONDER_DEVICE_REGISTRATION_H_

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/context.h"

namespace yonder::device {

// A program as it arrives, checked against the limits chunk by chunk.
class ProgramDraft {
 public:
  ProgramDraft(const Services& services, std::shared_ptr<Account> account)
      : services_(&services), account_(std::move(account)) {}

  absl::Status Append(const v1::CompileRequest& request);

 private:
  friend class Registration;

  absl::Status Begin(const v1::CompileRequest& request);
  absl::Status Charge(uint64_t bytes);

  const Services* services_;
  std::shared_ptr<Account> account_;
  bool begun_ = false;
  uint64_t handle_ = 0;
  std::optional<v1::CompileMode> mode_;  // Present for a cluster.
  CompileJob job_;
  std::string source_;
  std::vector<Reservation> reservations_;
};

using DescriptionCallback = absl::AnyInvocable<void(absl::StatusOr<v1::ProgramDescription>) &&>;

// A session's unfinished registrations, oldest first. Guarded by its lock.
using CompileQueue = std::deque<Operation*>;

// Only so many at the front of the queue may compile. With the ten compiles in the background,
// that still leaves other sessions some of the backend's sixteen workers.
inline constexpr size_t kMaxSessionCompiles = 4;

// Calls `done`, without the session's lock, when the operation ends. It is in `queue` until then.
OperationPtr MakeRegistration(Context& context, CompileQueue& queue, ProgramDraft draft,
                              DescriptionCallback done);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_REGISTRATION_H_
