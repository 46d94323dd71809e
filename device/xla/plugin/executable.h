#ifndef YONDER_DEVICE_XLA_PLUGIN_EXECUTABLE_H_
#define YONDER_DEVICE_XLA_PLUGIN_EXECUTABLE_H_

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/backend.h"
#include "device/xla/plugin/code.pb.h"
#include "device/xla/plugin/program.h"
#include "device/xla/plugin/turnstile.h"

namespace yonder::device {

// The devices to compile a program for at first, or none if it can be portable. XLA's plugins take
// no callbacks for a portable program, so one with channels is compiled for each device it meets.
std::vector<int> FirstDevices(const v1::ProgramDescription& description);

// A program on a plugin's devices.
//
// A cancelled launch returns at once, but the program cannot be stopped: it keeps its devices until
// it ends by itself, with its transfers failing.
class PluginExecutable final : public Executable {
 public:
  // `program` is the code as compiled for FirstDevices.
  PluginExecutable(std::shared_ptr<const Plugin> plugin, std::shared_ptr<Turnstile> turnstile,
                   v1::ProgramDescription description, std::shared_ptr<const PluginCode> code,
                   std::shared_ptr<const PluginProgram> program);

  bool brief() const override { return false; }
  absl::StatusOr<Outputs> Run(const RunRequest& request) const override;

 private:
  struct Launch;

  PluginProgram::Result ProgramFor(const RunRequest& request) const;
  absl::Status GatherArguments(const RunRequest& request, Launch& launch) const;

  const std::shared_ptr<const Plugin> plugin_;
  const std::shared_ptr<Turnstile> turnstile_;
  const std::shared_ptr<const v1::ProgramDescription> description_;
  const std::shared_ptr<const PluginCode> code_;
  const bool portable_;

  mutable std::mutex mutex_;
  // By devices, or under none if portable.
  mutable std::map<std::vector<int>, std::shared_ptr<const PluginProgram>> programs_;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_EXECUTABLE_H_
