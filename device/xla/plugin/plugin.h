#ifndef YONDER_DEVICE_XLA_PLUGIN_PLUGIN_H_
#define YONDER_DEVICE_XLA_PLUGIN_PLUGIN_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "device/xla/backends.h"
#include "xla/pjrt/c/pjrt_c_api.h"

// Declares `args` for the function PJRT_`name`, with the given designated initialisers.
#define YONDER_PJRT_ARGS(args, name, ...) \
  PJRT_##name##_Args args = {.struct_size = PJRT_##name##_Args_STRUCT_SIZE, __VA_ARGS__}

// Calls the plugin's function PJRT_`name`, and gives a status.
#define YONDER_PJRT_CALL(plugin, name, args) (plugin).Call(&PJRT_Api::PJRT_##name, #name, args)

namespace yonder::device {

// A loaded PJRT plugin and its one client. Whatever the client made must hold a reference to this.
// The library is never unloaded, because plugins leave threads behind. Thread-safe.
class Plugin {
 public:
  struct Device {
    PJRT_Device* handle = nullptr;
    int id = 0;  // The plugin's, which need not be the index.
    std::string kind;
  };

  // Each error is one line.
  static absl::StatusOr<std::shared_ptr<const Plugin>> Open(const PluginOptions& options);

  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  ~Plugin();

  PJRT_Client* client() const { return client_; }
  // Those that this process can address.
  const std::vector<Device>& devices() const { return devices_; }
  const std::string& platform() const { return platform_; }
  // Of the platform and of the API.
  const std::string& version() const { return version_; }

  // Use YONDER_PJRT_CALL. A function that the plugin lacks is UNIMPLEMENTED.
  template <typename Args>
  absl::Status Call(PJRT_Error* (*PJRT_Api::*function)(Args*), std::string_view name,
                    Args& args) const {
    const auto* const slot = &(api_.*function);
    if (reinterpret_cast<const char*>(slot + 1) >
            reinterpret_cast<const char*>(&api_) + api_.struct_size ||
        *slot == nullptr) {
      return absl::UnimplementedError("the plugin has no PJRT_" + std::string(name));
    }
    return Consume((*slot)(&args));
  }

  // Blocks, and then frees the event.
  absl::Status Await(PJRT_Event* event) const;

 private:
  explicit Plugin(const PJRT_Api& api) : api_(api) {}

  absl::Status CreateClient(const PluginOptions& options);
  absl::Status Describe();
  // Frees the error. Null is OK.
  absl::Status Consume(PJRT_Error* error) const;

  const PJRT_Api& api_;
  PJRT_Client* client_ = nullptr;
  std::vector<Device> devices_;
  std::string platform_;
  std::string version_;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_PLUGIN_H_
