#include "device/xla/tensorflow/cluster.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/wire.h"
#include "xla/xla_data.pb.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

bool IsFixed(const v1::Parameter& parameter) {
  return !parameter.constant() && !parameter.resource() && !parameter.unranked() &&
         std::ranges::count(parameter.shape().dims(), Shape::kUnknownDim) == 0;
}

bool Accepts(const v1::Parameter& parameter, const v1::Shape& shape) {
  const v1::Shape& wanted = parameter.shape();
  if (wanted.type() != v1::ELEMENT_TYPE_UNSPECIFIED && wanted.type() != shape.type()) return false;
  return parameter.unranked() ||
         std::ranges::equal(wanted.dims(), shape.dims(), [](int64_t open, int64_t given) {
           return open == Shape::kUnknownDim || open == given;
         });
}

absl::Status CheckArgument(int index, const v1::Parameter& parameter, const v1::Tensor& argument) {
  if (!argument.has_shape()) {
    if (parameter.resource()) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrFormat("argument %d has no shape, which only a resource may lack", index));
  }
  const Shape given = wire::FromProto(argument.shape());
  if (!Accepts(parameter, argument.shape())) {
    const Shape wanted = wire::FromProto(parameter.shape());
    return absl::InvalidArgumentError(absl::StrFormat(
        "argument %d is %v, but the program takes %s", index, given,
        parameter.unranked() ? absl::StrCat(NameOf(wanted.type), "[...]") : wanted.ToString()));
  }
  if (parameter.constant() && argument.data().size() != given.byte_size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "argument %d is a compile-time constant, so the signature must have its value", index));
  }
  return absl::OkStatus();
}

void SetShape(const xla::ShapeProto& from, v1::Shape* to) {
  to->set_type(static_cast<v1::ElementType>(from.element_type()));
  *to->mutable_dims() = from.dimensions();
}

}  // namespace

absl::StatusOr<std::optional<v1::Signature>> BindSignature(const CompileJob& job,
                                                           v1::ProgramDescription& description) {
  auto& parameters = *description.mutable_parameters();
  for (const uint32_t index : job.options().constant_parameters()) {
    if (index >= static_cast<uint32_t>(parameters.size())) {
      return absl::InvalidArgumentError(
          absl::StrFormat("parameter %d is named as a constant, but the program has %d parameters",
                          index, parameters.size()));
    }
    if (parameters[index].shape().type() == v1::TOKEN) {
      return absl::InvalidArgumentError(
          absl::StrFormat("parameter %d is named as a constant, but it is a token", index));
    }
    parameters[index].set_constant(true);
  }
  if (job.goal() == CompileJob::DESCRIPTION) return std::nullopt;

  v1::Signature signature = job.signature();
  if (!job.has_signature()) {
    if (!std::ranges::all_of(parameters, IsFixed)) return std::nullopt;
    for (const v1::Parameter& parameter : parameters) {
      *signature.add_arguments()->mutable_shape() = parameter.shape();
    }
  }
  if (signature.arguments_size() != parameters.size()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the program takes %d arguments, not %d", parameters.size(), signature.arguments_size()));
  }
  for (int i = 0; i < parameters.size(); ++i) {
    const v1::Tensor& argument = signature.arguments(i);
    YONDER_RETURN_IF_ERROR(CheckArgument(i, parameters[i], argument));
    parameters[i].set_unranked(false);
    parameters[i].clear_shape();
    if (argument.has_shape()) *parameters[i].mutable_shape() = argument.shape();
  }
  return signature;
}

absl::Status BindOutputs(const xla::ShapeProto& tuple, v1::ProgramDescription& description) {
  const int results = description.results_size();
  if (tuple.tuple_shapes_size() != results + description.updates_size()) {
    return absl::InternalError(absl::StrFormat("the lowered program has %d outputs instead of %d",
                                               tuple.tuple_shapes_size(),
                                               results + description.updates_size()));
  }
  for (int i = 0; i < tuple.tuple_shapes_size(); ++i) {
    const xla::ShapeProto& shape = tuple.tuple_shapes(i);
    if (i >= results) {
      SetShape(shape, description.mutable_updates(i - results)->mutable_shape());
      continue;
    }
    v1::Result& result = *description.mutable_results(i);
    SetShape(shape, result.mutable_shape());
    result.set_unranked(false);
    result.set_bounded(std::ranges::count(shape.is_dynamic_dimension(), true) > 0);
  }
  return absl::OkStatus();
}

}  // namespace yonder::device
