#include "device/xla/plugin/plugin.h"

#include <dlfcn.h>

#include <cmath>
#include <filesystem>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

// The first with `non_donatable_input_indices`. An older plugin would take every aliased argument.
constexpr int kOldestMinorVersion = 39;

absl::StatusOr<const PJRT_Api*> LoadApi(const std::string& path) {
  // A path without a slash would be looked for among the system's libraries.
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(path, error);
  if (error) return absl::NotFoundError(error.message());
  void* const library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return absl::InvalidArgumentError(dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  if (get_api == nullptr) return absl::InvalidArgumentError("it does not export GetPjrtApi");
  const PJRT_Api* const api = get_api();
  if (api == nullptr) return absl::InvalidArgumentError("its GetPjrtApi returned null");
  const PJRT_Api_Version& version = api->pjrt_api_version;
  if (version.major_version != PJRT_API_MAJOR || version.minor_version < kOldestMinorVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("it has version ", version.major_version, ".", version.minor_version,
                     " of the PJRT C API, and this daemon needs ", PJRT_API_MAJOR, ".",
                     kOldestMinorVersion, " or a later ", PJRT_API_MAJOR, ".x"));
  }
  return api;
}

// Refers to both strings.
PJRT_NamedValue ParseOption(const std::string& name, const std::string& text) {
  PJRT_NamedValue value = {.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                           .name = name.data(),
                           .name_size = name.size(),
                           .value_size = 1};
  if (text == "true" || text == "false") {
    value.type = PJRT_NamedValue_kBool;
    value.bool_value = text == "true";
  } else if (int64_t whole = 0; absl::SimpleAtoi(text, &whole)) {
    value.type = PJRT_NamedValue_kInt64;
    value.int64_value = whole;
  } else if (float real = 0; absl::SimpleAtof(text, &real) && std::isfinite(real)) {
    value.type = PJRT_NamedValue_kFloat;
    value.float_value = real;
  } else {
    value.type = PJRT_NamedValue_kString;
    value.string_value = text.data();
    value.value_size = text.size();
  }
  return value;
}

std::string OneLine(std::string_view text) { return absl::StrReplaceAll(text, {{"\n", " "}}); }

}  // namespace

absl::StatusOr<std::shared_ptr<const Plugin>> Plugin::Open(const PluginOptions& options) {
  std::shared_ptr<Plugin> plugin;
  const absl::Status status = [&]() -> absl::Status {
    YONDER_ASSIGN_OR_RETURN(const PJRT_Api* api, LoadApi(options.path));
    plugin.reset(new Plugin(*api));
    YONDER_RETURN_IF_ERROR(plugin->CreateClient(options));
    return plugin->Describe();
  }();
  if (status.ok()) return plugin;
  return absl::Status(status.code(), absl::StrCat("cannot use the PJRT plugin ", options.path, ": ",
                                                  OneLine(status.message())));
}

Plugin::~Plugin() {
  if (client_ == nullptr) return;
  YONDER_PJRT_ARGS(destroy, Client_Destroy, .client = client_);
  YONDER_PJRT_CALL(*this, Client_Destroy, destroy).IgnoreError();
}

absl::Status Plugin::CreateClient(const PluginOptions& options) {
  YONDER_PJRT_ARGS(initialize, Plugin_Initialize);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Plugin_Initialize, initialize));
  std::vector<PJRT_NamedValue> values;
  values.reserve(options.options.size());
  for (const auto& [name, text] : options.options) values.push_back(ParseOption(name, text));
  YONDER_PJRT_ARGS(create, Client_Create, .create_options = values.data(),
                   .num_options = values.size());
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Client_Create, create));
  client_ = create.client;
  return absl::OkStatus();
}

absl::Status Plugin::Describe() {
  YONDER_PJRT_ARGS(name, Client_PlatformName, .client = client_);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Client_PlatformName, name));
  platform_.assign(name.platform_name, name.platform_name_size);
  YONDER_PJRT_ARGS(version, Client_PlatformVersion, .client = client_);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Client_PlatformVersion, version));
  version_ = absl::StrCat(OneLine({version.platform_version, version.platform_version_size}),
                          ", PJRT C API ", api_.pjrt_api_version.major_version, ".",
                          api_.pjrt_api_version.minor_version);

  YONDER_PJRT_ARGS(list, Client_AddressableDevices, .client = client_);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Client_AddressableDevices, list));
  for (PJRT_Device* device : std::span(list.addressable_devices, list.num_addressable_devices)) {
    YONDER_PJRT_ARGS(get, Device_GetDescription, .device = device);
    YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, Device_GetDescription, get));
    YONDER_PJRT_ARGS(id, DeviceDescription_Id, .device_description = get.device_description);
    YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, DeviceDescription_Id, id));
    YONDER_PJRT_ARGS(kind, DeviceDescription_Kind, .device_description = get.device_description);
    YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*this, DeviceDescription_Kind, kind));
    devices_.push_back({device, id.id, std::string(kind.device_kind, kind.device_kind_size)});
  }
  return devices_.empty() ? absl::FailedPreconditionError("it has no device") : absl::OkStatus();
}

absl::Status Plugin::Await(PJRT_Event* event) const {
  YONDER_PJRT_ARGS(await, Event_Await, .event = event);
  absl::Status status = YONDER_PJRT_CALL(*this, Event_Await, await);
  YONDER_PJRT_ARGS(destroy, Event_Destroy, .event = event);
  YONDER_PJRT_CALL(*this, Event_Destroy, destroy).IgnoreError();
  return status;
}

absl::Status Plugin::Consume(PJRT_Error* error) const {
  if (error == nullptr) return absl::OkStatus();
  YONDER_PJRT_ARGS(destroy, Error_Destroy);
  YONDER_PJRT_ARGS(code, Error_GetCode, .error = error, .code = PJRT_Error_Code_UNKNOWN);
  destroy.error = api_.PJRT_Error_GetCode(&code);
  if (destroy.error != nullptr) api_.PJRT_Error_Destroy(&destroy);
  YONDER_PJRT_ARGS(message, Error_Message, .error = error);
  api_.PJRT_Error_Message(&message);
  absl::Status status(static_cast<absl::StatusCode>(code.code),
                      std::string_view(message.message, message.message_size));
  destroy.error = error;
  api_.PJRT_Error_Destroy(&destroy);
  return status.ok() ? absl::UnknownError("the plugin failed without saying why") : status;
}

}  // namespace yonder::device
