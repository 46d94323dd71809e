// The commands that order work and move no data: events, host functions and Synchronize.
#ifndef YONDER_DEVICE_SYNC_OPERATIONS_H_
#define YONDER_DEVICE_SYNC_OPERATIONS_H_

#include "device/context.h"

namespace yonder::device {

// The caller adds the record as the output.
OperationPtr MakeRecordEvent();
// Serves for WaitEvent and AwaitEvent, which differ only in having a stream.
absl::StatusOr<OperationPtr> MakeWaitEvent(Context& context, uint64_t event);
absl::StatusOr<OperationPtr> MakeTimeEvents(Context& context, const v1::TimeEvents& events);
absl::StatusOr<v1::EventReport> QueryEvent(Context& context, uint64_t event);

OperationPtr MakeSynchronize();

OperationPtr MakeHostFunction(Context& context);
// Does nothing unless it names a host function that has been reached and has not ended.
void ReturnFromHostFunction(Context& context, const v1::HostFunctionReturn& result);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_SYNC_OPERATIONS_H_
