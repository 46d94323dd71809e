#include "device/sync_operations.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/wire.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

class RecordEvent final : public Operation {
 public:
  Step Poll() override {
    outputs[0]->time = Now();
    outputs[0]->status = stream->first_error;
    return Done();
  }
};

class WaitEvent final : public Operation {
 public:
  Step Poll() override { return Done(); }
};

class TimeEvents final : public Operation {
 public:
  Step Poll() override {
    wire::ToProto(absl::Nanoseconds(inputs[1]->time - inputs[0]->time),
                  completion().mutable_elapsed());
    return Done();
  }
};

class Synchronize final : public Operation {
 public:
  Synchronize() { marks_stream = false; }

  Step Poll() override { return Done(std::exchange(stream->first_error, absl::OkStatus())); }
};

class HostFunction final : public Operation {
 public:
  explicit HostFunction(Context& context) : context_(context) {}

  Step Poll() override {
    if (result_) return Done(*result_);
    if (!std::exchange(reached_, true)) context_.scheduler.replies().AddReached(sequence);
    return Step::kWait;
  }

  void Return(absl::Status result) {
    if (!reached_ || result_) return;
    result_ = std::move(result);
    context_.scheduler.Wake(*this);
  }

  void DescribeWait(v1::StreamInfo& info) const override {
    info.set_waiting_for("the client's function");
  }

 private:
  Context& context_;
  bool reached_ = false;
  std::optional<absl::Status> result_;
};

absl::StatusOr<DefinitionPtr> LastRecord(const Context& context, uint64_t handle) {
  YONDER_ASSIGN_OR_RETURN(const auto event, context.handles.Find<Event>(handle));
  if (event->last_record) return event->last_record;
  return absl::FailedPreconditionError(absl::StrCat("event ", handle, " was never recorded"));
}

}  // namespace

OperationPtr MakeRecordEvent() { return std::make_unique<RecordEvent>(); }

absl::StatusOr<OperationPtr> MakeWaitEvent(Context& context, uint64_t event) {
  auto wait = std::make_unique<WaitEvent>();
  YONDER_ASSIGN_OR_RETURN(wait->inputs.emplace_back(), LastRecord(context, event));
  return wait;
}

absl::StatusOr<OperationPtr> MakeTimeEvents(Context& context, const v1::TimeEvents& events) {
  auto time = std::make_unique<TimeEvents>();
  YONDER_ASSIGN_OR_RETURN(time->inputs.emplace_back(), LastRecord(context, events.start()));
  YONDER_ASSIGN_OR_RETURN(time->inputs.emplace_back(), LastRecord(context, events.end()));
  return time;
}

absl::StatusOr<v1::EventReport> QueryEvent(Context& context, uint64_t event) {
  YONDER_ASSIGN_OR_RETURN(const DefinitionPtr record, LastRecord(context, event));
  v1::EventReport report;
  if (!record->ended) {
    report.set_state(v1::PENDING);
  } else if (record->status.ok()) {
    report.set_state(v1::COMPLETE);
  } else {
    report.set_state(v1::FAILED);
    wire::ToProto(record->status, report.mutable_error());
  }
  return report;
}

OperationPtr MakeSynchronize() { return std::make_unique<Synchronize>(); }

OperationPtr MakeHostFunction(Context& context) { return std::make_unique<HostFunction>(context); }

void ReturnFromHostFunction(Context& context, const v1::HostFunctionReturn& result) {
  if (auto* function = dynamic_cast<HostFunction*>(context.scheduler.Find(result.sequence()))) {
    function->Return(result.has_error() ? wire::FromProto(result.error()) : absl::OkStatus());
  }
}

}  // namespace yonder::device
