// Cancel, Run and Trace.
#include <atomic>
#include <optional>

#include "device/one_shot.h"
#include "server/calls.h"
#include "server/waiting_call.h"

namespace yonder::server {
namespace {

class CancelCall final : public WaitingCall<grpc::ServerUnaryReactor> {
 public:
  CancelCall(const Caller& caller, const v1::CancelRequest& request) {
    auto session = caller.FindSession(request.session());
    if (!Continues(session.status())) return;
    session_ = *std::move(session);
    session_->WhenArrived(waiter_, request.through(), [this, &request](absl::Status arrived) {
      End(arrived.ok() ? session_->Cancel(request) : arrived);
    });
  }
};

class RunCall final : public grpc::ServerUnaryReactor {
 public:
  RunCall(const Caller& caller, const v1::RunRequest& request, v1::RunResponse& response) {
    const auto done = [this, &response](absl::StatusOr<v1::RunResponse> outcome) {
      if (outcome.ok()) response = std::move(*outcome);
      Finish(ToGrpc(outcome.status()));
    };
    run_ = caller.identity.ok()
               ? device::OneShot::Start(caller.runtime, *caller.identity, request, done)
               : caller.identity.status();
    if (!run_.ok()) done(run_.status());
  }

 private:
  void OnCancel() override {
    if (run_.ok()) run_->Cancel();
  }
  void OnDone() override { delete this; }

  absl::StatusOr<device::OneShot> run_;
};

// Writes what has gathered, pauses if that was little, and repeats until a write fails.
class TraceCall final : public grpc::ServerWriteReactor<v1::TraceResponse> {
 public:
  TraceCall(const Caller& caller, std::optional<std::string> visible)
      : services_(caller.runtime.services()) {
    const bool allowed = ++count_ <= kMaxTraces;
    if (!caller.identity.ok()) {
      Finish(ToGrpc(caller.identity.status()));
    } else if (!allowed) {
      Finish({grpc::StatusCode::RESOURCE_EXHAUSTED, "16 traces are being recorded already"});
    } else {
      recording_.emplace(services_.tracer, std::move(visible));
      StartWrite(&response_);
    }
  }

 private:
  static constexpr int kMaxTraces = 16;  // Each may hold 16 MiB of spans.
  static constexpr int kManySpans = 1000;
  static constexpr absl::Duration kPause = absl::Milliseconds(100);

  void OnWriteDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::CANCELLED);
    const absl::Duration pause =
        response_.spans_size() < kManySpans ? kPause : absl::ZeroDuration();
    const std::lock_guard lock(mutex_);
    alarm_ = services_.timer.After(pause, [this] {
      {
        const std::lock_guard armed(mutex_);
      }
      response_ = recording_->Take();
      StartWrite(&response_);
    });
  }

  void OnDone() override {
    --count_;
    delete this;
  }

  static inline std::atomic<int> count_ = 0;
  device::Services& services_;
  std::optional<device::Tracer::Recording> recording_;
  v1::TraceResponse response_;
  std::mutex mutex_;  // Keeps the alarm from going off before it is stored.
  device::Timer::Alarm alarm_;
};

}  // namespace

grpc::ServerUnaryReactor* StartCancel(const Caller& caller, const v1::CancelRequest& request) {
  return new CancelCall(caller, request);
}

grpc::ServerUnaryReactor* StartRun(const Caller& caller, const v1::RunRequest& request,
                                   v1::RunResponse& response) {
  return new RunCall(caller, request, response);
}

grpc::ServerWriteReactor<v1::TraceResponse>* StartTrace(const Caller& caller,
                                                        std::optional<std::string> visible) {
  return new TraceCall(caller, std::move(visible));
}

}  // namespace yonder::server
