#ifndef YONDER_DEVICE_HOST_PORT_H_
#define YONDER_DEVICE_HOST_PORT_H_

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "device/listener.h"
#include "device/scheduler.h"

namespace yonder::device {

class LaunchChannels;

// Where the host channels of a session's running launches meet its two host RPCs. Launches take
// turns in each message, so a chatty one delays no other. Guarded by the session's lock.
class HostPort {
 public:
  explicit HostPort(Scheduler& scheduler);

  void Add(uint64_t launch, LaunchChannels& channels) { launches_[launch] = &channels; }
  void Remove(uint64_t launch) { launches_.erase(launch); }

  // These say that there is something to take. A value may wait a moment for a request, if both
  // go to one subscriber.
  void AnnounceValues() { values.ready = true; }
  void AnnounceValuesBeforeRequest();
  void AnnounceRequests() { (merged_ ? values : requests).ready = true; }

  // These return whether they added anything.
  bool TakeValues(v1::HostRecvResponse& response);
  bool TakeRequests(v1::HostSendResponse& response);

  // For a new subscriber: makes all that is unacknowledged, or unanswered, new again.
  void RewindValues(bool with_requests);
  void RewindRequests();

  void Acknowledge(const v1::Acknowledgement& acknowledgement);

  Subscription values;
  Subscription requests;

 private:
  // Gives each launch in turn the room that is left in one message, to use up.
  void Fill(uint64_t& cursor, absl::FunctionRef<void(LaunchChannels&, int64_t& room)> take);

  bool FillRequests(v1::HostSendResponse& response);

  Scheduler& scheduler_;
  std::map<uint64_t, LaunchChannels*> launches_;
  bool merged_ = false;  // Requests go to the subscriber of the values.
  uint64_t values_cursor_ = 0;
  uint64_t requests_cursor_ = 0;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_HOST_PORT_H_
