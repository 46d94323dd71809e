// Makes the backends that run on XLA. This header includes none of XLA's.
#ifndef YONDER_DEVICE_XLA_BACKENDS_H_
#define YONDER_DEVICE_XLA_BACKENDS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "device/backend.h"

namespace yonder::device {

// The processes in which programs are parsed, checked, compiled and evaluated.
struct WorkerOptions {
  // Starts a process whose main function returns WorkerMain().
  std::vector<std::string> command;
  // Of one job. Errors name them as the fields of v1::Limits do.
  absl::Duration compile_time = absl::Minutes(10);
  uint64_t compile_memory_bytes = uint64_t{8} << 30;
  int program_nesting = 256;
  // Custom call targets to allow beyond the backend's own.
  std::vector<std::string> custom_calls;
};

// Serves the process that started this one, until that goes away. Returns the exit status.
int WorkerMain();

struct CpuOptions {
  int devices = 1;
  // Compute threads; zero means one per core.
  int threads = 0;
};

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const CpuOptions& options,
                                                        const WorkerOptions& workers);

struct PluginOptions {
  // A shared library that exports GetPjrtApi.
  std::string path;
  // Passed to the plugin's client. A value that reads as a boolean or a number is passed as one.
  std::map<std::string, std::string> options;
  // A launch that waits for its host holds up its whole device, so it may not do so for long.
  absl::Duration host_timeout = absl::Seconds(30);
};

absl::StatusOr<std::unique_ptr<Backend>> MakePluginBackend(const PluginOptions& options,
                                                           const WorkerOptions& workers);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_BACKENDS_H_
