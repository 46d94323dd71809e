#ifndef YONDER_FUTURE_H_
#define YONDER_FUTURE_H_

#include <memory>
#include <type_traits>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace yonder {

namespace internal {
class FutureState;
}  // namespace internal

// The outcome of work on the daemon. It ends exactly once, in a value or an error, even if the
// daemon is lost or the client is closed. Copies share the outcome, and dropping them all cancels
// nothing. Thread-safe.
template <typename T = void>
class Future {
 public:
  using Outcome = std::conditional_t<std::is_void_v<T>, absl::Status, absl::StatusOr<T>>;

  bool IsReady() const;

  // Blocks until the outcome is there. After `timeout` it gives DEADLINE_EXCEEDED, and the work
  // goes on. Inside a host handler or a stream's function, it gives FAILED_PRECONDITION if the work
  // is ordered after the caller's own, and so could never end.
  Outcome Await(absl::Duration timeout = absl::InfiniteDuration()) const;

  // Calls `callback` once: right here if the outcome is there, and otherwise on one of the
  // library's threads, never a network thread. It may block, and may use the client.
  void OnReady(absl::AnyInvocable<void(const Outcome&) &&> callback) const;

 private:
  std::shared_ptr<internal::FutureState> state_;
};

}  // namespace yonder

#endif  // YONDER_FUTURE_H_
