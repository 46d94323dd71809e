#ifndef YONDER_EVENT_H_
#define YONDER_EVENT_H_

#include <memory>

#include "absl/time/time.h"
#include "yonder/future.h"

namespace yonder {

namespace internal {
struct Access;
class EventState;
}  // namespace internal

// A point in a stream, which Stream::Record sets and may set again.
//
// Each call binds to the last record queued before it, and is FAILED_PRECONDITION if there is none.
// A record carries its stream's first error since the last Synchronize. Copies share the event.
// Thread-safe.
class Event {
 public:
  // Names nothing: every use fails.
  Event() = default;

  // Ends with the record.
  Future<> Ready() const;

  // Asks the daemon: false if the record is pending, true if it is complete, or its error.
  Future<bool> Query() const;

  // Waits for both, and gives the time from `start` to this event on the daemon's clock.
  Future<absl::Duration> ElapsedSince(const Event& start) const;

 private:
  friend struct internal::Access;
  std::shared_ptr<internal::EventState> state_;
};

}  // namespace yonder

#endif  // YONDER_EVENT_H_
