#ifndef YONDER_SERVER_FLAGS_H_
#define YONDER_SERVER_FLAGS_H_

#include <optional>
#include <string>
#include <variant>

#include "device/disk_cache.h"
#include "device/runtime.h"
#include "device/xla/backends.h"
#include "server/access.h"

namespace yonder::server {

struct Flags {
  std::string listen;
  std::string socket_group;
  bool insecure = false;
  AccessOptions access;

  device::RuntimeOptions runtime;
  std::optional<device::DiskCache::Options> cache;
  bool cache_chosen = false;  // The folder was named, so doing without it is no option.

  device::CpuOptions cpu;
  device::PluginOptions plugin;
  device::WorkerOptions workers;

  std::string metrics;
  absl::Duration drain;
};

// Gives an exit status instead, after printing help, the version or one line of error.
std::variant<Flags, int> ParseFlags(int argc, char** argv);

}  // namespace yonder::server

#endif  // YONDER_SERVER_FLAGS_H_
