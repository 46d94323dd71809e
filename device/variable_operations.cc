#include "device/variable_operations.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "proto/wire.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

using Transaction = VariableStore::Transaction;

// One transaction on one variable.
class VariableOperation final : public Operation {
 public:
  using Body = absl::AnyInvocable<absl::Status(Operation&, Transaction&)>;

  VariableOperation(Context& context, Body body) : context_(context), body_(std::move(body)) {}

  Step Poll() override {
    if (!transaction_) {
      transaction_.emplace(context_.services.variables, context_.identity, variables,
                           context_.scheduler.Waker(*this));
    }
    if (!transaction_->granted()) return Step::kWait;
    absl::Status status = body_(*this, *transaction_);
    if (status.ok()) transaction_->Commit();
    return Done(std::move(status));
  }

  void DescribeWait(v1::StreamInfo& info) const override {
    info.set_waiting_for(absl::StrCat("another session's use of ", variables[0].key.ToString()));
  }

 private:
  Context& context_;
  Body body_;
  std::optional<Transaction> transaction_;
};

absl::StatusOr<OperationPtr> Make(Context& context, const v1::VariableName& name, bool writes,
                                  VariableOperation::Body body) {
  auto operation = std::make_unique<VariableOperation>(context, std::move(body));
  YONDER_ASSIGN_OR_RETURN(operation->variables.emplace_back(), AccessTo(context, name, writes));
  return operation;
}

}  // namespace

absl::StatusOr<VariableAccess> AccessTo(const Context& context, const v1::VariableName& name,
                                        bool writes) {
  YONDER_ASSIGN_OR_RETURN(VariableKey key, VariableKey::From(name, context.identity));
  if (writes && key.owner != context.identity) {
    return absl::PermissionDeniedError(
        absl::StrCat("only ", key.owner, " may change its ", key.ToString()));
  }
  return VariableAccess{std::move(key), writes};
}

absl::StatusOr<OperationPtr> MakeCreateVariable(Context& context,
                                                const v1::CreateVariable& create) {
  std::optional<Shape> shape;
  if (create.has_shape()) {
    YONDER_ASSIGN_OR_RETURN(shape, wire::ValidShape(create.shape()));
  }
  return Make(context, create.variable(), /*writes=*/true,
              [shape](Operation& operation, Transaction& transaction) {
                if (transaction.exists(0)) {
                  return absl::AlreadyExistsError(
                      absl::StrCat(operation.variables[0].key.ToString(), " already exists"));
                }
                transaction.Create(0, shape);
                return transaction.CheckWrite(0, shape ? &*shape : nullptr);
              });
}

absl::StatusOr<OperationPtr> MakeAssignVariable(Context& context,
                                                const v1::AssignVariable& assign) {
  YONDER_ASSIGN_OR_RETURN(OperationPtr assignment,
                          Make(context, assign.variable(), /*writes=*/true,
                               [](Operation& operation, Transaction& transaction) {
                                 const ValuePtr& value = operation.inputs[0]->value;
                                 transaction.Assign(0, value);
                                 return transaction.CheckWrite(0, &value->shape());
                               }));
  YONDER_ASSIGN_OR_RETURN(assignment->inputs.emplace_back(),
                          context.handles.Find<Definition>(assign.buffer()));
  return assignment;
}

absl::StatusOr<OperationPtr> MakeReadVariable(Context& context, const v1::ReadVariable& read) {
  return Make(context, read.variable(), /*writes=*/false,
              [](Operation& operation, Transaction& transaction) {
                YONDER_ASSIGN_OR_RETURN(operation.outputs[0]->value, transaction.value(0));
                return absl::OkStatus();
              });
}

absl::StatusOr<OperationPtr> MakeDeleteVariable(Context& context,
                                                const v1::DeleteVariable& remove) {
  return Make(context, remove.variable(), /*writes=*/true,
              [](Operation& operation, Transaction& transaction) {
                if (!transaction.exists(0)) {
                  return absl::NotFoundError(
                      absl::StrCat(operation.variables[0].key.ToString(), " does not exist"));
                }
                transaction.Delete(0);
                return absl::OkStatus();
              });
}

}  // namespace yonder::device
