#include "device/xla/plugin/callbacks.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "device/xla/block.h"
#include "proto/wire.h"
#include "yonder/status_macros.h"

namespace yonder::device {
namespace {

// A program that takes this many values of zeros is taken to be in a loop that only the host could
// have ended.
constexpr int kMostRecvsOfZeros = 1000;

absl::Status WrongSize(uint64_t bytes, const Shape& shape) {
  return absl::UnimplementedError(absl::StrCat("the plugin transfers ", shape, " as ", bytes,
                                               " bytes, and not as ", shape.byte_size()));
}

// The plugin frees the chunk, even if it refuses it.
absl::Status AddChunk(const Plugin& plugin, PJRT_CopyToDeviceStream* stream, Block bytes) {
  auto* const owner = new Block(std::move(bytes));
  PJRT_Chunk chunk = {.data = owner->bytes().data(),
                      .size = owner->bytes().size(),
                      .deleter = [](void*, void* block) { delete static_cast<Block*>(block); },
                      .deleter_arg = owner};
  // XLA does not call the deleter of a chunk with no address.
  if (chunk.data == nullptr) chunk.data = owner;
  YONDER_PJRT_ARGS(add, CopyToDeviceStream_AddChunk, .stream = stream, .chunk = &chunk);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(plugin, CopyToDeviceStream_AddChunk, add));
  return plugin.Await(add.transfer_complete);
}

absl::StatusOr<Block> Zeros(size_t size) {
  YONDER_ASSIGN_OR_RETURN(Block block, Block::Allocate(size));
  std::ranges::fill(block.bytes(), std::byte{0});
  return block;
}

}  // namespace

bool HasStrictCallbacks(const Plugin& plugin) { return plugin.platform() == "yonder"; }

Callbacks::Callbacks(std::shared_ptr<const Plugin> plugin,
                     const v1::ProgramDescription& description, int64_t first_channel_id,
                     std::span<const int> devices, HostLink* host)
    : plugin_(std::move(plugin)), host_(host) {
  for (const int device : devices) {
    int64_t id = first_channel_id;
    for (int index = 0; index < description.channels_size(); ++index) {
      const v1::Channel& channel = description.channels(index);
      for (int operand = 0; operand < channel.shapes_size(); ++operand, ++id) {
        endpoints_.push_back(
            {this, {device, index, operand}, wire::FromProto(channel.shapes(operand))});
        if (channel.direction() == v1::HOST_RECV) {
          sends_.push_back({id, &endpoints_.back(), OnSend});
        } else {
          recvs_.push_back({id, &endpoints_.back(), OnRecv});
        }
      }
    }
  }
  for (size_t i = 0; i < devices.size(); ++i) {
    send_lists_.push_back(sends_.data() + i * (sends_.size() / devices.size()));
    recv_lists_.push_back(recvs_.data() + i * (recvs_.size() / devices.size()));
  }
}

void Callbacks::Install(PJRT_ExecuteOptions& options) {
  // XLA's GPU client looks for a device's recv callbacks only if it has a send callback.
  static constexpr int64_t kUnusedChannel = -1;
  if (sends_.empty() && !recvs_.empty()) {
    sends_.assign(1, {kUnusedChannel, &endpoints_.front(), OnSend});
    std::ranges::fill(send_lists_, sends_.data());
    options.num_send_ops = 1;
  } else {
    options.num_send_ops = sends_.size() / send_lists_.size();
  }
  options.num_recv_ops = recvs_.size() / recv_lists_.size();
  options.send_callbacks = send_lists_.data();
  options.recv_callbacks = recv_lists_.data();
}

absl::Status Callbacks::Close() {
  std::unique_lock lock(mutex_);
  host_ = nullptr;
  idle_.wait(lock, [&] { return in_progress_ == 0; });
  return failure_;
}

PJRT_Error* Callbacks::OnSend(PJRT_Chunk* chunk, PJRT_CallbackError* make_error, size_t /*total*/,
                              bool done, void* endpoint) {
  Endpoint& from = *static_cast<Endpoint*>(endpoint);
  const absl::Status status = from.owner->Note(
      from.owner->Send(from, {static_cast<std::byte*>(chunk->data), chunk->size}, done));
  if (chunk->deleter != nullptr) chunk->deleter(chunk->data, chunk->deleter_arg);
  if (status.ok()) return nullptr;
  return (*make_error)(static_cast<PJRT_Error_Code>(status.code()), status.message().data(),
                       status.message().size());
}

void Callbacks::OnRecv(PJRT_CopyToDeviceStream* stream, void* endpoint) {
  const Endpoint& to = *static_cast<Endpoint*>(endpoint);
  // The last chunk may let the execution end, and these callbacks with it, before this returns.
  const std::shared_ptr<Callbacks> owner = to.owner->shared_from_this();
  owner->Note(owner->Recv(to, stream)).IgnoreError();
  YONDER_PJRT_ARGS(destroy, CopyToDeviceStream_Destroy, .stream = stream);
  YONDER_PJRT_CALL(*owner->plugin_, CopyToDeviceStream_Destroy, destroy).IgnoreError();
}

absl::Status Callbacks::Send(Endpoint& endpoint, std::span<std::byte> chunk, bool done) {
  std::vector<std::byte> whole;
  {
    const std::lock_guard lock(mutex_);
    if (!done || !endpoint.pieces.empty()) {
      endpoint.pieces.insert(endpoint.pieces.end(), chunk.begin(), chunk.end());
      if (!done) return absl::OkStatus();
      whole.swap(endpoint.pieces);
      chunk = whole;
    }
  }
  if (chunk.size() != endpoint.shape.byte_size()) return WrongSize(chunk.size(), endpoint.shape);
  return Transfer(TransferKind::kSend, endpoint, chunk);
}

absl::Status Callbacks::Recv(const Endpoint& endpoint, PJRT_CopyToDeviceStream* stream) {
  YONDER_PJRT_ARGS(total, CopyToDeviceStream_TotalBytes, .stream = stream);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin_, CopyToDeviceStream_TotalBytes, total));
  YONDER_PJRT_ARGS(granule, CopyToDeviceStream_GranuleSize, .stream = stream);
  YONDER_RETURN_IF_ERROR(YONDER_PJRT_CALL(*plugin_, CopyToDeviceStream_GranuleSize, granule));

  // The whole stream is a multiple of the granule, so one chunk will do, padded to that size.
  const int64_t size = static_cast<int64_t>(endpoint.shape.byte_size());
  const int64_t unit = std::max<int64_t>(granule.granule_size_in_bytes, 1);
  const int64_t padded = (size + unit - 1) / unit * unit;
  const absl::Status status = [&]() -> absl::Status {
    if (total.total_bytes != padded) return WrongSize(total.total_bytes, endpoint.shape);
    YONDER_ASSIGN_OR_RETURN(Block value, Block::Allocate(padded));
    std::ranges::fill(value.bytes().subspan(size), std::byte{0});
    YONDER_RETURN_IF_ERROR(Transfer(TransferKind::kRecv, endpoint, value.bytes().first(size)));
    // If the plugin refuses the value, it would refuse zeros too.
    Note(AddChunk(*plugin_, stream, std::move(value))).IgnoreError();
    return absl::OkStatus();
  }();
  // Noted first, since the program may end as soon as it has its zeros.
  if (Note(status).ok() || HasStrictCallbacks(*plugin_)) return status;

  // XLA's GPU client waits forever on a stream that is destroyed before it is full. A chunk that
  // overflows the stream does stop the program there, but might leave another plugin waiting, so
  // that is the last resort.
  const bool overflow = failed_recvs_.fetch_add(1) >= kMostRecvsOfZeros;
  YONDER_ASSIGN_OR_RETURN(Block zeros, Zeros(total.total_bytes + (overflow ? unit : 0)));
  return AddChunk(*plugin_, stream, std::move(zeros));
}

absl::Status Callbacks::Transfer(TransferKind kind, const Endpoint& endpoint,
                                 std::span<std::byte> value) {
  std::unique_lock lock(mutex_);
  if (!failure_.ok()) return failure_;
  if (host_ == nullptr) return absl::CancelledError("the launch has ended");
  HostLink& host = *host_;
  ++in_progress_;
  lock.unlock();
  absl::Status status = TransferAndWait(host, kind, endpoint.site, value);
  lock.lock();
  failure_.Update(status);
  if (--in_progress_ == 0) idle_.notify_all();
  return status;
}

absl::Status Callbacks::Note(absl::Status status) {
  if (!status.ok()) {
    const std::lock_guard lock(mutex_);
    failure_.Update(status);
  }
  return status;
}

}  // namespace yonder::device
