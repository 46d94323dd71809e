#include "device/xla/plugin/program.h"

#include <algorithm>
#include <utility>

#include "google/protobuf/text_format.h"
#include "proto/wire.h"
#include "xla/pjrt/compile_options.pb.h"
#include "xla/service/hlo.pb.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

constexpr std::string_view kFormat = "hlo";

constexpr std::string_view kIdentityModule = R"pb(
  name: "identity"
  entry_computation_name: "main"
  entry_computation_id: 1
  host_program_shape {
    parameters {
      element_type: F32
      layout {}
    }
    parameter_names: "x"
    result {
      element_type: F32
      layout {}
    }
  }
  computations {
    name: "main"
    id: 1
    root_id: 2
    instructions {
      name: "x"
      id: 2
      opcode: "parameter"
      shape {
        element_type: F32
        layout {}
      }
    }
  }
)pb";

std::string Options(const Plugin& plugin, const PluginCode& code, std::span<const int> devices) {
  xla::CompileOptionsProto options;
  options.set_compile_portable_executable(devices.empty());
  xla::ExecutableBuildOptionsProto& build = *options.mutable_executable_build_options();
  build.set_device_ordinal(-1);
  build.set_num_replicas(code.replicas());
  build.set_num_partitions(code.partitions());
  build.set_use_spmd_partitioning(code.partitions() > 1);
  // The description already has each device's shapes, so the partitioner must not choose others.
  build.add_allow_spmd_sharding_propagation_to_parameters(false);
  build.add_allow_spmd_sharding_propagation_to_output(false);
  if (!devices.empty()) {
    xla::DeviceAssignmentProto& assignment = *build.mutable_device_assignment();
    assignment.set_replica_count(code.replicas());
    assignment.set_computation_count(code.partitions());
    for (int partition = 0; partition < code.partitions(); ++partition) {
      auto& column = *assignment.add_computation_devices();
      for (int replica = 0; replica < code.replicas(); ++replica) {
        column.add_replica_device_ids(
            plugin.devices()[devices[replica * code.partitions() + partition]].id);
      }
    }
  }
  return options.SerializeAsString();
}

}  // namespace

PluginProgram::Result PluginProgram::Compile(std::shared_ptr<const Plugin> plugin,
                                             const PluginCode& code, std::span<const int> devices) {
  const std::string options = Options(*plugin, code, devices);
  const PJRT_Program program = {.struct_size = PJRT_Program_STRUCT_SIZE,
                                .code = const_cast<char*>(code.module().data()),
                                .code_size = code.module().size(),
                                .format = kFormat.data(),
                                .format_size = kFormat.size()};
  YONDER_PJRT_ARGS(compile, Client_Compile, .client = plugin->client(), .program = &program,
                   .compile_options = options.data(), .compile_options_size = options.size());
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, Client_Compile, compile));
  return std::make_shared<const PluginProgram>(std::move(plugin), compile.executable);
}

PluginProgram::Result PluginProgram::Deserialize(std::shared_ptr<const Plugin> plugin,
                                                 std::string_view bytes) {
  YONDER_PJRT_ARGS(load, Executable_DeserializeAndLoad, .client = plugin->client(),
                   .serialized_executable = bytes.data(),
                   .serialized_executable_size = bytes.size());
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, Executable_DeserializeAndLoad, load));
  return std::make_shared<const PluginProgram>(std::move(plugin), load.loaded_executable);
}

bool PluginProgram::CanBeStored(const std::shared_ptr<const Plugin>& plugin) {
  xla::HloModuleProto module;
  if (!google::protobuf::TextFormat::ParseFromString(kIdentityModule, &module)) return false;
  PluginCode code;
  code.set_module(module.SerializeAsString());
  code.set_replicas(1);
  code.set_partitions(1);
  const Result program = Compile(plugin, code, {});
  if (!program.ok()) return false;
  const absl::StatusOr<std::string> bytes = (*program)->Serialize();
  return bytes.ok() && Deserialize(plugin, *bytes).ok();
}

PluginProgram::PluginProgram(std::shared_ptr<const Plugin> plugin, PJRT_LoadedExecutable* loaded)
    : plugin_(std::move(plugin)), loaded_(loaded) {
  YONDER_PJRT_ARGS(get, LoadedExecutable_GetExecutable, .loaded_executable = loaded_);
  if (YONDER_PJRT_CALL(*plugin_, LoadedExecutable_GetExecutable, get).ok()) {
    executable_ = get.executable;
  }
}

PluginProgram::~PluginProgram() {
  YONDER_PJRT_ARGS(destroy, Executable_Destroy, .executable = executable_);
  YONDER_PJRT_CALL(*plugin_, Executable_Destroy, destroy).IgnoreError();
  YONDER_PJRT_ARGS(unload, LoadedExecutable_Destroy, .executable = loaded_);
  YONDER_PJRT_CALL(*plugin_, LoadedExecutable_Destroy, unload).IgnoreError();
}

absl::StatusOr<std::string> PluginProgram::Serialize() const {
  if (executable_ == nullptr) return absl::UnimplementedError("the plugin hides its executables");
  YONDER_PJRT_ARGS(serialize, Executable_Serialize, .executable = executable_);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin_, Executable_Serialize, serialize));
  std::string bytes(serialize.serialized_bytes, serialize.serialized_bytes_size);
  serialize.serialized_executable_deleter(serialize.serialized_executable);
  return bytes;
}

void PluginProgram::Measure(v1::ProgramDescription& description) const {
  if (executable_ == nullptr) return;
  YONDER_PJRT_ARGS(stats, Executable_GetCompiledMemoryStats, .executable = executable_);
  if (YONDER_PJRT_CALL(*plugin_, Executable_GetCompiledMemoryStats, stats).ok()) {
    const auto known = [](int64_t bytes) { return std::max<int64_t>(bytes, 0); };
    v1::MemoryNeeds& memory = *description.mutable_memory();
    memory.set_scratch_bytes(known(stats.temp_size_in_bytes));
    memory.set_code_bytes(known(stats.generated_code_size_in_bytes));
  }
  YONDER_PJRT_ARGS(cost, Executable_GetCostAnalysis, .executable = executable_);
  if (!YONDER_PJRT_CALL(*plugin_, Executable_GetCostAnalysis, cost).ok()) return;
  for (const PJRT_NamedValue& property : std::span(cost.properties, cost.num_properties)) {
    if (property.type != PJRT_NamedValue_kFloat) continue;
    (*description.mutable_cost())[wire::Presentable({property.name, property.name_size})] =
        property.float_value;
  }
}

}  // namespace yonder::device
