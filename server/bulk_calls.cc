// Compile, Upload and Download. Each does one thing at a time, so it needs no lock.
#include <algorithm>
#include <optional>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "server/calls.h"
#include "server/shared_memory.h"
#include "server/waiting_call.h"

namespace yonder::server {
namespace {

class CompileCall final : public WaitingCall<grpc::ServerReadReactor<v1::CompileRequest>> {
 public:
  CompileCall(Caller caller, v1::CompileResponse& response)
      : caller_(std::move(caller)), response_(response) {
    if (Continues(caller_.identity.status())) StartRead(&request_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (ok) {
      if (Continues(Append())) StartRead(&request_);
    } else if (caller_.context.IsCancelled()) {
      End(absl::CancelledError());
    } else if (!draft_) {
      End(absl::InvalidArgumentError("Compile got no message"));
    } else {
      session_->Compile(waiter_, *std::move(draft_), [this](auto description) {
        if (!Continues(description.status())) return;
        *response_.mutable_description() = *std::move(description);
        End(absl::OkStatus());
      });
    }
  }

  absl::Status Append() {
    if (!session_) {
      YONDER_ASSIGN_OR_RETURN(session_, caller_.FindSession(request_.session()));
      draft_ = session_->NewProgram();
    }
    session_->Renew();
    return draft_->Append(request_);
  }

  const Caller caller_;
  v1::CompileResponse& response_;
  v1::CompileRequest request_;
  std::optional<device::ProgramDraft> draft_;
};

class UploadCall final : public WaitingCall<grpc::ServerReadReactor<v1::UploadRequest>> {
 public:
  explicit UploadCall(Caller caller) : caller_(std::move(caller)) {
    if (Continues(caller_.identity.status())) StartRead(&request_);
  }

 private:
  void OnReadDone(bool ok) override {
    if (!ok) {
      if (session_) session_->Trace("uploads", "upload", bytes_, start_);
      return End(inflow_ && !partial_ ? inflow_->CheckWhole() : absl::OkStatus());
    }
    if (inflow_) return Store();
    partial_ = request_.partial();
    auto session = caller_.FindSession(request_.session());
    if (!Continues(session.status())) return;
    session_ = *std::move(session);
    session_->WhenArrived(waiter_, request_.command(), [this](absl::Status arrived) {
      auto inflow = arrived.ok() ? session_->FindUpload(request_.command()) : arrived;
      if (!inflow.ok() || *inflow == nullptr) return End(inflow.status());
      inflow_ = *std::move(inflow);
      Store();
    });
  }

  void Store() {
    session_->Renew();
    if (Continues(Write())) StartRead(&request_);
  }

  absl::Status Write() {
    if (request_.has_shared()) {
      YONDER_ASSIGN_OR_RETURN(const auto bytes, SharedBytes(*session_, request_.shared()));
      bytes_ += bytes.size();
      return inflow_->Write(request_.offset(), bytes);
    }
    uint64_t offset = request_.offset();
    YONDER_RETURN_IF_ERROR(inflow_->CheckFits(offset, request_.data().size()));
    for (const std::string_view piece : request_.data().Chunks()) {
      YONDER_RETURN_IF_ERROR(inflow_->Write(offset, wire::AsBytes(piece)));
      offset += piece.size();
    }
    bytes_ += request_.data().size();
    return absl::OkStatus();
  }

  const Caller caller_;
  v1::UploadRequest request_;
  std::shared_ptr<device::Inflow> inflow_;
  bool partial_ = false;
  const int64_t start_ = device::Now();
  uint64_t bytes_ = 0;
};

class DownloadCall final : public WaitingCall<grpc::ServerWriteReactor<v1::DownloadResponse>> {
 public:
  DownloadCall(const Caller& caller, const v1::DownloadRequest& request) : request_(request) {
    auto session = caller.FindSession(request.session());
    if (!Continues(session.status())) return;
    session_ = *std::move(session);
    session_->WhenArrived(waiter_, request.after(), [this](absl::Status arrived) {
      if (!Continues(arrived)) return;
      session_->Download(waiter_, request_.buffer(), request_.range(), [this](auto outflow) {
        if (Continues(outflow.ok() ? Begin(*std::move(outflow)) : outflow.status())) WriteChunk();
      });
    });
  }

 private:
  absl::Status Begin(device::Outflow outflow) {
    start_ = device::Now();
    wire::ToProto(outflow.value->shape(), response_.mutable_shape());
    size_ = outflow.view.bytes.size();
    if (!request_.has_shared()) {
      rest_ = outflow.view.bytes;
      outflow_ = std::make_shared<device::Outflow>(std::move(outflow));
      return absl::OkStatus();
    }
    YONDER_ASSIGN_OR_RETURN(const auto shared, SharedBytes(*session_, request_.shared()));
    if (size_ > shared.size()) {
      return absl::OutOfRangeError(
          absl::StrCat(size_, " bytes do not fit a shared range of ", shared.size()));
    }
    std::ranges::copy(outflow.view.bytes, shared.begin());
    return absl::OkStatus();
  }

  void WriteChunk() {
    const auto chunk = rest_.first(std::min(rest_.size(), wire::kChunkBytes));
    rest_ = rest_.subspan(chunk.size());
    if (!rest_.empty()) {
      // gRPC writes straight from the device's memory, which the cord keeps alive.
      response_.set_data(absl::MakeCordFromExternal(wire::AsText(chunk), [keep = outflow_] {}));
      return StartWrite(&response_);
    }
    // The last chunk is a copy, so that a client that has it finds the value released, and can
    // donate it or count on its memory.
    response_.set_data(wire::AsText(chunk));
    outflow_ = nullptr;
    session_->Trace("downloads", "download", size_, start_);
    StartWriteAndFinish(&response_, grpc::WriteOptions(), grpc::Status::OK);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return End(absl::CancelledError());
    session_->Renew();
    response_.clear_shape();
    WriteChunk();
  }

  const v1::DownloadRequest& request_;
  v1::DownloadResponse response_;
  std::shared_ptr<const device::Outflow> outflow_;
  std::span<const std::byte> rest_;
  int64_t start_ = 0;
  uint64_t size_ = 0;
};

}  // namespace

grpc::ServerReadReactor<v1::CompileRequest>* StartCompile(Caller caller,
                                                          v1::CompileResponse& response) {
  return new CompileCall(std::move(caller), response);
}

grpc::ServerReadReactor<v1::UploadRequest>* StartUpload(Caller caller) {
  return new UploadCall(std::move(caller));
}

grpc::ServerWriteReactor<v1::DownloadResponse>* StartDownload(const Caller& caller,
                                                              const v1::DownloadRequest& request) {
  return new DownloadCall(caller, request);
}

}  // namespace yonder::server
