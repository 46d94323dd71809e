#ifndef YONDER_DEVICE_XLA_PLUGIN_MEMORY_H_
#define YONDER_DEVICE_XLA_PLUGIN_MEMORY_H_

#include <memory>
#include <span>

#include "device/backend.h"
#include "device/xla/plugin/plugin.h"

namespace yonder::device {

// Shared, because an abandoned launch may still be using a buffer when its Memory goes.
using PluginBuffer = std::shared_ptr<PJRT_Buffer>;

PluginBuffer OwnBuffer(std::shared_ptr<const Plugin> plugin, PJRT_Buffer* buffer);

// A value in one of a plugin's buffers. Devices are indices into the plugin's.
class PluginMemory final : public Memory {
 public:
  using Result = absl::StatusOr<std::unique_ptr<PluginMemory>>;

  // Waits until the buffer is ready. If `bounded`, the dimensions of `shape` are upper bounds.
  static Result Adopt(std::shared_ptr<const Plugin> plugin, PluginBuffer buffer, int device,
                      Shape shape, bool bounded = false);
  static Result Upload(std::shared_ptr<const Plugin> plugin, int device, const Shape& shape,
                       std::span<const std::byte> bytes);
  static absl::StatusOr<std::unique_ptr<Staging>> Stage(std::shared_ptr<const Plugin> plugin,
                                                        int device, const Shape& shape);

  const Shape& shape() const override { return shape_; }
  Shape on_device_shape() const override { return padded_shape_; }
  uint64_t on_device_bytes() const override { return on_device_bytes_; }
  // Each view is a new copy on the host.
  absl::StatusOr<HostView> View() const override;

  Result CopyTo(int device) const;

  // The value as a launch takes it, which is with a static shape.
  absl::StatusOr<PluginBuffer> AsArgument() const;

 private:
  PluginMemory() = default;

  std::shared_ptr<const Plugin> plugin_;
  PluginBuffer buffer_;
  int device_ = 0;
  bool bounded_ = false;
  Shape shape_;
  Shape padded_shape_;
  uint64_t on_device_bytes_ = 0;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_PLUGIN_MEMORY_H_
