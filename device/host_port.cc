#include "device/host_port.h"

#include <utility>

#include "device/launch_channels.h"
#include "proto/wire.h"

namespace yonder::device {

HostPort::HostPort(Scheduler& scheduler) : scheduler_(scheduler) {
  scheduler.Watch(values);
  scheduler.Watch(requests);
}

void HostPort::AnnounceValuesBeforeRequest() {
  if (!merged_) return AnnounceValues();
  scheduler_.NotifySoon(values);
}

void HostPort::Fill(uint64_t& cursor,
                    absl::FunctionRef<void(LaunchChannels&, int64_t& room)> take) {
  int64_t room = wire::kChunkBytes;
  auto next = launches_.upper_bound(cursor);
  for (size_t left = launches_.size(); left > 0 && room > 0; --left, ++next) {
    if (next == launches_.end()) next = launches_.begin();
    cursor = next->first;
    take(*next->second, room);
  }
}

bool HostPort::TakeValues(v1::HostRecvResponse& response) {
  Fill(values_cursor_,
       [&](LaunchChannels& channels, int64_t& room) { channels.TakeValues(response, room); });
  if (merged_ && FillRequests(*response.mutable_host_send())) return true;
  response.clear_host_send();
  return !response.values().empty();
}

bool HostPort::TakeRequests(v1::HostSendResponse& response) {
  return !merged_ && FillRequests(response);
}

bool HostPort::FillRequests(v1::HostSendResponse& response) {
  Fill(requests_cursor_,
       [&](LaunchChannels& channels, int64_t& room) { channels.TakeRequests(response, room); });
  return !response.requests().empty() || !response.credits().empty();
}

void HostPort::RewindValues(bool with_requests) {
  if (std::exchange(merged_, with_requests) || with_requests) RewindRequests();
  for (const auto& [launch, channels] : launches_) channels->RewindValues();
}

void HostPort::RewindRequests() {
  for (const auto& [launch, channels] : launches_) channels->RewindRequests();
  AnnounceRequests();
}

void HostPort::Acknowledge(const v1::Acknowledgement& acknowledgement) {
  const auto found = launches_.find(acknowledgement.launch());
  if (found != launches_.end()) found->second->Acknowledge(acknowledgement);
}

}  // namespace yonder::device
