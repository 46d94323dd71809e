#ifndef YONDER_DEVICE_XLA_PLUGIN_PROGRAM_H_
#define YONDER_DEVICE_XLA_PLUGIN_PROGRAM_H_

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "device/xla/plugin/code.pb.h"
#include "device/xla/plugin/plugin.h"
#include "yonder/v1/program.pb.h"

namespace yonder::device {

// A program that a plugin has compiled and loaded. Thread-safe.
class PluginProgram {
 public:
  using Result = absl::StatusOr<std::shared_ptr<const PluginProgram>>;

  // `devices` are replica-major. With none, the program is portable: a launch names its device.
  static Result Compile(std::shared_ptr<const Plugin> plugin, const PluginCode& code,
                        std::span<const int> devices);
  static Result Deserialize(std::shared_ptr<const Plugin> plugin, std::string_view bytes);

  // Whether a small program survives Serialize and Deserialize.
  static bool CanBeStored(const std::shared_ptr<const Plugin>& plugin);

  PluginProgram(std::shared_ptr<const Plugin> plugin, PJRT_LoadedExecutable* loaded);
  PluginProgram(const PluginProgram&) = delete;
  PluginProgram& operator=(const PluginProgram&) = delete;
  ~PluginProgram();

  PJRT_LoadedExecutable* loaded() const { return loaded_; }

  absl::StatusOr<std::string> Serialize() const;
  // Sets the memory needs and costs, as far as the plugin knows them.
  void Measure(v1::ProgramDescription& description) const;

 private:
  const std::shared_ptr<const Plugin> plugin_;
  PJRT_LoadedExecutable* const loaded_;
  PJRT_Executable* executable_ = nullptr;  // Null if the plugin would not give it.
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_PROGRAM_H_
