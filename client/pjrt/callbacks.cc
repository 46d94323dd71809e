#include "client/pjrt/callbacks.h"

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/pjrt/event.h"
#include "client/pjrt/scheduler.h"

namespace yonder::pjrt {
namespace {

// The value for one recv, as its callback supplies it. Thread-safe.
class IncomingValue {
 public:
  explicit IncomingValue(Shape shape) : shape_(std::move(shape)) {}

  uint64_t total_bytes() const { return shape_.byte_size(); }

  uint64_t current_bytes() const {
    const std::lock_guard lock(mutex_);
    return received_;
  }

  // Takes the chunk over, even if it fails.
  absl::Status Add(const PJRT_Chunk& chunk) {
    const std::shared_ptr<const void> owner(chunk.data, [chunk](void* data) {
      if (chunk.deleter != nullptr) chunk.deleter(data, chunk.deleter_arg);
    });
    const std::span bytes(static_cast<const std::byte*>(chunk.data), chunk.size);

    const std::lock_guard lock(mutex_);
    if (value_ || bytes.size() > total_bytes() - received_) {
      return absl::InvalidArgumentError(absl::StrCat("a chunk of ", bytes.size(),
                                                     " bytes does not fit ", shape_, ", which has ",
                                                     received_, " already"));
    }
    received_ += bytes.size();
    if (bytes.size() == total_bytes()) {
      value_ = Tensor::Borrow(shape_, bytes, owner);
    } else {
      pieces_->insert(pieces_->end(), bytes.begin(), bytes.end());
      if (received_ == total_bytes()) value_ = Tensor::Borrow(shape_, *pieces_, pieces_);
    }
    changed_.notify_all();
    return absl::OkStatus();
  }

  // No more chunks will come.
  void End() {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    changed_.notify_all();
  }

  absl::StatusOr<Tensor> Await(const std::stop_token& closing) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait(lock, closing, [&] { return value_ || ended_; })) {
      return absl::CancelledError("the client was closed");
    }
    if (value_) return *value_;
    if (total_bytes() == 0) return Tensor::FromBytes(shape_, {});
    return absl::AbortedError(absl::StrCat("the recv callback gave up after ", received_,
                                           " of the ", total_bytes(), " bytes of ", shape_));
  }

 private:
  const Shape shape_;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  uint64_t received_ = 0;
  const std::shared_ptr<std::vector<std::byte>> pieces_ =
      std::make_shared<std::vector<std::byte>>();
  std::optional<absl::StatusOr<Tensor>> value_;
  bool ended_ = false;
};

}  // namespace
}  // namespace yonder::pjrt

struct PJRT_CopyToDeviceStream {
  std::shared_ptr<yonder::pjrt::IncomingValue> value;
};

namespace yonder::pjrt {
namespace {

absl::Status Send(const PJRT_SendCallbackInfo& info, const Tensor& value) {
  PJRT_CallbackError make_error = [](PJRT_Error_Code code, const char* message, size_t size) {
    return new PJRT_Error{{static_cast<absl::StatusCode>(code), std::string_view(message, size)}};
  };
  // The callback owns the chunk, and nothing else reads these bytes.
  PJRT_Chunk chunk = {.data = const_cast<std::byte*>(value.bytes().data()),
                      .size = value.bytes().size(),
                      .deleter = [](void*, void* owner) { delete static_cast<Tensor*>(owner); },
                      .deleter_arg = new Tensor(value)};
  // XLA never calls the deleter of a chunk with no address.
  if (chunk.data == nullptr) chunk.data = chunk.deleter_arg;

  const CallbackScope scope;
  const std::unique_ptr<PJRT_Error> error(
      info.send_callback(&chunk, &make_error, chunk.size, /*done=*/true, info.user_arg));
  return error ? error->status : absl::OkStatus();
}

absl::StatusOr<Tensor> Recv(const PJRT_RecvCallbackInfo& info, const Shape& shape,
                            const std::stop_token& closing) {
  const auto value = std::make_shared<IncomingValue>(shape);
  const CallbackScope scope;
  info.recv_callback(new PJRT_CopyToDeviceStream{value}, info.user_arg);
  return value->Await(closing);
}

// Callbacks by channel, then by device.
template <typename Info>
auto ByChannel(Info* const* lists, size_t count, std::span<const int> devices) {
  std::map<int64_t, std::map<int, Info>> channels;
  for (size_t d = 0; d < devices.size() && count > 0; ++d) {
    for (const Info& info : std::span(lists[d], count))
      channels[info.channel_id][devices[d]] = info;
  }
  return channels;
}

absl::Status NoCallback(const HostRequest& request) {
  return absl::FailedPreconditionError(
      absl::StrCat("channel ", request.channel_id, " has no callback on device ", request.device));
}

}  // namespace

HostChannels HandlersFor(const PJRT_ExecuteOptions& options, std::span<const int> devices,
                         const std::stop_token& closing) {
  HostChannels host;
  for (auto& [id, infos] : ByChannel(options.send_callbacks, options.num_send_ops, devices)) {
    host.OnRecv(id, [infos = std::move(infos)](const HostMessage& message) {
      const auto info = infos.find(message.device);
      return info == infos.end() ? NoCallback(message) : Send(info->second, message.value);
    });
  }
  for (auto& [id, infos] : ByChannel(options.recv_callbacks, options.num_recv_ops, devices)) {
    host.OnSend(id, [infos = std::move(infos), closing](const HostRequest& request) {
      const auto info = infos.find(request.device);
      return info == infos.end() ? NoCallback(request) : Recv(info->second, request.shape, closing);
    });
  }
  return host;
}

void AddRecvStreamFunctions(PJRT_Api& api) {
  YONDER_PJRT_ENTRY(api, PJRT_CopyToDeviceStream_Destroy, [](auto& args) {
    if (args.stream != nullptr) args.stream->value->End();
    delete args.stream;
  });
  YONDER_PJRT_ENTRY(api, PJRT_CopyToDeviceStream_AddChunk, [](auto& args) {
    args.transfer_complete = NewEvent(args.stream->value->Add(*args.chunk));
  });
  YONDER_PJRT_ENTRY(api, PJRT_CopyToDeviceStream_TotalBytes,
                    [](auto& args) { args.total_bytes = args.stream->value->total_bytes(); });
  YONDER_PJRT_ENTRY(api, PJRT_CopyToDeviceStream_CurrentBytes,
                    [](auto& args) { args.current_bytes = args.stream->value->current_bytes(); });
  YONDER_PJRT_ENTRY(api, PJRT_CopyToDeviceStream_GranuleSize,
                    [](auto& args) { args.granule_size_in_bytes = 1; });
}

}  // namespace yonder::pjrt
