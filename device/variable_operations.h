// The commands that use one variable.
#ifndef YONDER_DEVICE_VARIABLE_OPERATIONS_H_
#define YONDER_DEVICE_VARIABLE_OPERATIONS_H_

#include "device/context.h"

namespace yonder::device {

absl::StatusOr<OperationPtr> MakeCreateVariable(Context& context, const v1::CreateVariable& create);
absl::StatusOr<OperationPtr> MakeAssignVariable(Context& context, const v1::AssignVariable& assign);
// The caller adds the buffer as the output.
absl::StatusOr<OperationPtr> MakeReadVariable(Context& context, const v1::ReadVariable& read);
absl::StatusOr<OperationPtr> MakeDeleteVariable(Context& context, const v1::DeleteVariable& remove);

// Checks the name, and that the session's identity owns the variable if the access `writes`.
absl::StatusOr<VariableAccess> AccessTo(const Context& context, const v1::VariableName& name,
                                        bool writes);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_VARIABLE_OPERATIONS_H_
