#ifndef YONDER_DEVICE_XLA_PLUGIN_ABANDONABLE_H_
#define YONDER_DEVICE_XLA_PLUGIN_ABANDONABLE_H_

#include <chrono>
#include <future>
#include <system_error>
#include <thread>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace yonder::device {

// A Cancellation can only be polled.
inline constexpr std::chrono::milliseconds kPollInterval(20);

// PJRT can stop neither a compile nor a launch. So this calls `work`, which returns a StatusOr, on
// a thread of its own, and waits only until `check` gives an error. `work` then runs on unobserved,
// so it must own all that it uses. It is destroyed before its result is returned.
template <typename Work, typename Check>
std::invoke_result_t<Work&> RunAbandonably(Work work, Check check) {
  using Result = std::invoke_result_t<Work&>;
  std::promise<Result> promise;
  std::future<Result> result = promise.get_future();
  try {
    std::thread([work = std::move(work), promise = std::move(promise)]() mutable {
      Result value = Work(std::move(work))();
      promise.set_value(std::move(value));
    }).detach();
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  while (result.wait_for(kPollInterval) != std::future_status::ready) {
    if (absl::Status status = check(); !status.ok()) return status;
  }
  return result.get();
}

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_ABANDONABLE_H_
