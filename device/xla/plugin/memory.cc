#include "device/xla/plugin/memory.h"

#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "device/xla/block.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

absl::StatusOr<PJRT_Buffer_Type> BufferType(ElementType type) {
  using enum ElementType;
  // In the order of PJRT_Buffer_Type.
  static constexpr ElementType kTypes[] = {
      kInvalid,       kPred,       kS8,         kS16, kS32,  kS64,   kU8,   kU16,    kU32,
      kU64,           kF16,        kF32,        kF64, kBF16, kC64,   kC128, kF8E5M2, kF8E4M3FN,
      kF8E4M3B11FNUZ, kF8E5M2FNUZ, kF8E4M3FNUZ, kS4,  kU4,   kToken, kS2,   kU2,     kF8E4M3,
      kF8E3M4,        kF8E8M0FNU,  kF4E2M1FN};
  static_assert(std::size(kTypes) == PJRT_Buffer_Type_F4E2M1FN + 1);
  for (size_t i = 1; i < std::size(kTypes); ++i) {
    if (kTypes[i] == type) return static_cast<PJRT_Buffer_Type>(i);
  }
  return absl::UnimplementedError(absl::StrCat("PJRT has no buffers of ", NameOf(type)));
}

class PluginStaging final : public Staging {
 public:
  PluginStaging(std::shared_ptr<const Plugin> plugin, int device, Shape shape, Block block)
      : plugin_(std::move(plugin)),
        device_(device),
        shape_(std::move(shape)),
        block_(std::move(block)) {}

  std::span<std::byte> bytes() override { return block_.bytes(); }

  absl::StatusOr<std::unique_ptr<Memory>> Finish() override {
    const Block block = std::move(block_);
    return PluginMemory::Upload(plugin_, device_, shape_, block.bytes());
  }

 private:
  const std::shared_ptr<const Plugin> plugin_;
  const int device_;
  const Shape shape_;
  Block block_;
};

}  // namespace

PluginBuffer OwnBuffer(std::shared_ptr<const Plugin> plugin, PJRT_Buffer* buffer) {
  return {buffer, [plugin = std::move(plugin)](PJRT_Buffer* owned) {
            YONDER_PJRT_ARGS(destroy, Buffer_Destroy, .buffer = owned);
            YONDER_PJRT_CALL(*plugin, Buffer_Destroy, destroy).IgnoreError();
          }};
}

PluginMemory::Result PluginMemory::Adopt(std::shared_ptr<const Plugin> plugin, PluginBuffer buffer,
                                         int device, Shape shape, bool bounded) {
  YONDER_PJRT_ARGS(ready, Buffer_ReadyEvent, .buffer = buffer.get());
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, Buffer_ReadyEvent, ready));
  YONDER_RETURN_IF_ERROR(plugin->Await(ready.event));

  std::unique_ptr<PluginMemory> memory(new PluginMemory);
  memory->padded_shape_ = shape;
  if (bounded) {
    YONDER_PJRT_ARGS(real, Buffer_UnpaddedDimensions, .buffer = buffer.get());
    YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, Buffer_UnpaddedDimensions, real));
    shape.dims.assign(real.unpadded_dims, real.unpadded_dims + real.num_dims);
    YONDER_RETURN_IF_ERROR(shape.Validate());
  }
  YONDER_PJRT_ARGS(size, Buffer_OnDeviceSizeInBytes, .buffer = buffer.get());
  memory->on_device_bytes_ = YONDER_PJRT_CALL(*plugin, Buffer_OnDeviceSizeInBytes, size).ok()
                                 ? size.on_device_size_in_bytes
                                 : memory->padded_shape_.byte_size();
  memory->plugin_ = std::move(plugin);
  memory->buffer_ = std::move(buffer);
  memory->device_ = device;
  memory->bounded_ = bounded;
  memory->shape_ = std::move(shape);
  return memory;
}

PluginMemory::Result PluginMemory::Upload(std::shared_ptr<const Plugin> plugin, int device,
                                          const Shape& shape, std::span<const std::byte> bytes) {
  YONDER_ASSIGN_OR_RETURN(const PJRT_Buffer_Type type, BufferType(shape.type));
  YONDER_PJRT_ARGS(
      upload, Client_BufferFromHostBuffer, .client = plugin->client(), .data = bytes.data(),
      .type = type, .dims = shape.dims.data(), .num_dims = shape.dims.size(),
      .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes,
      .device = plugin->devices()[device].handle);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin, Client_BufferFromHostBuffer, upload));
  PluginBuffer buffer = OwnBuffer(plugin, upload.buffer);
  YONDER_RETURN_IF_ERROR(plugin->Await(upload.done_with_host_buffer));
  return Adopt(std::move(plugin), std::move(buffer), device, shape);
}

absl::StatusOr<std::unique_ptr<Staging>> PluginMemory::Stage(std::shared_ptr<const Plugin> plugin,
                                                             int device, const Shape& shape) {
  YONDER_RETURN_IF_ERROR(BufferType(shape.type).status());
  YONDER_ASSIGN_OR_RETURN(Block block, Block::Allocate(shape.byte_size()));
  return std::make_unique<PluginStaging>(std::move(plugin), device, shape, std::move(block));
}

absl::StatusOr<HostView> PluginMemory::View() const {
  // A null destination would only ask for the size.
  if (shape_.byte_size() == 0) return HostView();
  YONDER_ASSIGN_OR_RETURN(Block block, Block::Allocate(shape_.byte_size()));
  Dims minor_to_major(shape_.dims.size());
  std::iota(minor_to_major.rbegin(), minor_to_major.rend(), 0);
  PJRT_Buffer_MemoryLayout row_major = {
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  const std::span<std::byte> bytes = block.bytes();
  YONDER_PJRT_ARGS(download, Buffer_ToHostBuffer, .src = buffer_.get(), .host_layout = &row_major,
                   .dst = bytes.data(), .dst_size = bytes.size());
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin_, Buffer_ToHostBuffer, download));
  YONDER_RETURN_IF_ERROR(plugin_->Await(download.event));
  return HostView{bytes, std::make_shared<Block>(std::move(block))};
}

absl::StatusOr<PluginBuffer> PluginMemory::AsArgument() const {
  if (!bounded_) return buffer_;
  YONDER_ASSIGN_OR_RETURN(const auto copy, CopyTo(device_));
  return copy->buffer_;
}

PluginMemory::Result PluginMemory::CopyTo(int device) const {
  // PJRT has no copy within a device, and none that drops padding.
  if (device == device_ || bounded_) {
    YONDER_ASSIGN_OR_RETURN(const HostView view, View());
    return Upload(plugin_, device, shape_, view.bytes);
  }
  YONDER_PJRT_ARGS(copy, Buffer_CopyToDevice, .buffer = buffer_.get(),
                   .dst_device = plugin_->devices()[device].handle);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin_, Buffer_CopyToDevice, copy));
  return Adopt(plugin_, OwnBuffer(plugin_, copy.dst_buffer), device, shape_);
}

}  // namespace yonder::device
