#ifndef YONDER_DEVICE_XLA_LOOP_CHECK_H_
#define YONDER_DEVICE_XLA_LOOP_CHECK_H_

#include "device/xla/strategy.h"

namespace yonder::device {

// Makes a loop of an optimised module call kCheckTarget once in its period. No pass may follow but
// scheduling and code generation.
void AddCancellationCheck(const LongLoop& long_loop);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_LOOP_CHECK_H_
