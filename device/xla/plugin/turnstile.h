#ifndef YONDER_DEVICE_XLA_PLUGIN_TURNSTILE_H_
#define YONDER_DEVICE_XLA_PLUGIN_TURNSTILE_H_

#include <algorithm>
#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "device/cancellation.h"
#include "device/xla/plugin/abandonable.h"

namespace yonder::device {

// Lets one launch at a time onto each device, in order of arrival.
//
// A plugin may have one queue for each device. There, two launches that span devices would
// deadlock if they arrived in different orders, and a queued launch could not be cancelled.
// Thread-safe. It must be owned by a shared_ptr.
class Turnstile : public std::enable_shared_from_this<Turnstile> {
 public:
  // The devices are the caller's until the last copy of this is gone.
  using Turn = std::shared_ptr<const void>;

  absl::StatusOr<Turn> Enter(std::span<const int> devices, const Cancellation& cancellation) {
    Turn turn;  // Outlives the lock, which its end takes.
    std::unique_lock lock(mutex_);
    const auto place = queue_.emplace(queue_.end(), devices.begin(), devices.end());
    turn = Turn(&*place, [self = shared_from_this(), place](const void*) { self->Leave(place); });
    const auto overlaps = [&](const std::vector<int>& earlier) {
      return std::ranges::find_first_of(earlier, devices) != earlier.end();
    };
    while (!cancellation.cancelled()) {
      if (std::none_of(queue_.begin(), place, overlaps)) return turn;
      left_.wait_for(lock, kPollInterval);
    }
    return cancellation.status();
  }

 private:
  using Queue = std::list<std::vector<int>>;

  void Leave(Queue::iterator place) {
    const std::lock_guard lock(mutex_);
    queue_.erase(place);
    left_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable left_;
  Queue queue_;  // The devices of each launch that is waiting or running.
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_TURNSTILE_H_
