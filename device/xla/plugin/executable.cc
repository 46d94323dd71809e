#include "device/xla/plugin/executable.h"

#include <algorithm>
#include <utility>

#include "device/xla/plugin/abandonable.h"
#include "device/xla/plugin/callbacks.h"
#include "device/xla/plugin/memory.h"
#include "proto/wire.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

// Pointers to the equal parts of `flat`, one for each device.
std::vector<PJRT_Buffer**> Rows(std::vector<PJRT_Buffer*>& flat, size_t devices) {
  std::vector<PJRT_Buffer**> rows(devices);
  for (size_t i = 0; i < devices; ++i) rows[i] = flat.data() + i * (flat.size() / devices);
  return rows;
}

}  // namespace

// One execution. It owns all that it uses, so that it can be abandoned.
struct PluginExecutable::Launch {
  std::shared_ptr<const Plugin> plugin;
  std::shared_ptr<const v1::ProgramDescription> description;
  std::shared_ptr<const PluginProgram> program;
  bool portable = false;
  std::vector<int> devices;
  std::vector<PluginBuffer> arguments;  // Device-major.
  std::vector<int64_t> not_donated;     // Indices among one device's arguments.
  std::shared_ptr<Callbacks> callbacks;
  Turnstile::Turn turn;

  absl::StatusOr<Outputs> operator()() {
    YONDER_ASSIGN_OR_RETURN(std::vector<PluginBuffer> buffers, Execute());
    turn.reset();
    Outputs outputs(buffers.size());
    const int results = description->results_size();
    const size_t per_device = buffers.size() / devices.size();
    for (size_t i = 0; i < buffers.size(); ++i) {
      const int index = static_cast<int>(i % per_device);
      const bool is_result = index < results;
      const v1::Shape& shape = is_result ? description->results(index).shape()
                                         : description->updates(index - results).shape();
      if (shape.type() == v1::TOKEN) continue;
      YONDER_ASSIGN_OR_RETURN(
          outputs[i], PluginMemory::Adopt(plugin, std::move(buffers[i]), devices[i / per_device],
                                          wire::FromProto(shape),
                                          is_result && description->results(index).bounded()));
    }
    return outputs;
  }

  absl::StatusOr<std::vector<PluginBuffer>> Execute() const {
    PJRT_ExecuteOptions options = {.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                                   .non_donatable_input_indices = not_donated.data(),
                                   .num_non_donatable_input_indices = not_donated.size()};
    callbacks->Install(options);
    std::vector<PJRT_Buffer*> inputs(arguments.size());
    std::ranges::transform(arguments, inputs.begin(), &PluginBuffer::get);
    std::vector<PJRT_Buffer*> outputs(devices.size() *
                                      (description->results_size() + description->updates_size()));
    const std::vector<PJRT_Buffer**> input_rows = Rows(inputs, devices.size());
    const std::vector<PJRT_Buffer**> output_rows = Rows(outputs, devices.size());
    std::vector<PJRT_Event*> events(devices.size());
    YONDER_PJRT_ARGS(execute, LoadedExecutable_Execute, .executable = program->loaded(),
                     .options = &options, .argument_lists = input_rows.data(),
                     .num_devices = devices.size(), .num_args = inputs.size() / devices.size(),
                     .output_lists = output_rows.data(), .device_complete_events = events.data(),
                     .execute_device = portable ? plugin->devices()[devices[0]].handle : nullptr);
    YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, LoadedExecutable_Execute, execute));

    std::vector<PluginBuffer> owned;
    owned.reserve(outputs.size());
    for (PJRT_Buffer* output : outputs) owned.push_back(OwnBuffer(plugin, output));
    absl::Status status;
    for (PJRT_Event* event : events) status.Update(plugin->Await(event));
    if (!status.ok()) return status;
    return owned;
  }
};

std::vector<int> FirstDevices(const v1::ProgramDescription& description) {
  if (description.devices().empty() && !description.channels().empty()) return {0};
  return {description.devices().begin(), description.devices().end()};
}

PluginExecutable::PluginExecutable(std::shared_ptr<const Plugin> plugin,
                                   std::shared_ptr<Turnstile> turnstile,
                                   v1::ProgramDescription description,
                                   std::shared_ptr<const PluginCode> code,
                                   std::shared_ptr<const PluginProgram> program)
    : plugin_(std::move(plugin)),
      turnstile_(std::move(turnstile)),
      description_(std::make_shared<v1::ProgramDescription>(std::move(description))),
      code_(std::move(code)),
      portable_(FirstDevices(*description_).empty()),
      programs_({{FirstDevices(*description_), std::move(program)}}) {}

absl::StatusOr<Outputs> PluginExecutable::Run(const RunRequest& request) const {
  const auto callbacks = std::make_shared<Callbacks>(
      plugin_, *description_, code_->first_channel_id(), request.devices, request.host);
  Launch launch = {.plugin = plugin_,
                   .description = description_,
                   .portable = portable_,
                   .devices = {request.devices.begin(), request.devices.end()},
                   .callbacks = callbacks};
  if (request.waits_for_device != nullptr) *request.waits_for_device = true;
  YONDER_ASSIGN_OR_RETURN(launch.program, ProgramFor(request));
  YONDER_ASSIGN_OR_RETURN(launch.turn, turnstile_->Enter(request.devices, *request.cancellation));
  if (request.waits_for_device != nullptr) *request.waits_for_device = false;
  YONDER_RETURN_IF_ERROR(GatherArguments(request, launch));
  absl::StatusOr<Outputs> outputs =
      RunAbandonably(std::move(launch), [&] { return request.cancellation->status(); });
  // A transfer's own error says more than what the plugin made of it.
  YONDER_RETURN_IF_ERROR(callbacks->Close());
  return outputs;
}

PluginProgram::Result PluginExecutable::ProgramFor(const RunRequest& request) const {
  std::vector<int> devices;
  if (!portable_) devices.assign(request.devices.begin(), request.devices.end());
  std::unique_lock lock(mutex_);
  if (const auto it = programs_.find(devices); it != programs_.end()) return it->second;
  lock.unlock();
  YONDER_ASSIGN_OR_RETURN(auto program, RunAbandonably(
                                            [plugin = plugin_, code = code_, devices] {
                                              return PluginProgram::Compile(plugin, *code, devices);
                                            },
                                            [&] { return request.cancellation->status(); }));
  lock.lock();
  return programs_.try_emplace(std::move(devices), std::move(program)).first->second;
}

absl::Status PluginExecutable::GatherArguments(const RunRequest& request, Launch& launch) const {
  const int parameters = description_->parameters_size();
  for (size_t d = 0; d < request.devices.size(); ++d) {
    int64_t index = 0;
    for (int p = 0; p < parameters; ++p) {
      // A resource with no value is no parameter of the module.
      if (!description_->parameters(p).has_shape()) continue;
      const RunRequest::Argument& argument = request.arguments[d * parameters + p];
      const auto* memory = static_cast<const PluginMemory*>(argument.memory);
      std::unique_ptr<PluginMemory> token;
      if (memory == nullptr) {
        // PJRT takes an empty array for a token.
        YONDER_ASSIGN_OR_RETURN(token, PluginMemory::Upload(plugin_, request.devices[d],
                                                            {ElementType::kPred, {0}}, {}));
        memory = token.get();
      }
      YONDER_ASSIGN_OR_RETURN(launch.arguments.emplace_back(), memory->AsArgument());
      if (!argument.donate) launch.not_donated.push_back(index);
      ++index;
    }
  }
  return absl::OkStatus();
}

}  // namespace yonder::device
