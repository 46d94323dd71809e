#include "server/server.h"

#include <chrono>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "device/digest.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/passive_listener.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "server/connection.h"
#include "server/errands.h"
#include "server/service.h"
#include "server/shared_memory.h"

namespace yonder::server {
namespace {

constexpr char kServiceName[] = "yonder.v1.DeviceService";
// A peer that vanishes without closing its connection is noticed after twice this.
constexpr int kKeepaliveMillis = 15'000;
// The library pings every 5 s at most; a faster client is dropped.
constexpr int kShortestPingMillis = 2'000;
constexpr int kMaxCallsPerConnection = 1024;
// For the last statuses to leave.
constexpr std::chrono::milliseconds kFarewell(200);

}  // namespace

struct Server::Door {
  std::unique_ptr<grpc::Service> service;
  std::unique_ptr<grpc::experimental::PassiveListener> listener;
  std::unique_ptr<grpc::Server> server;
};

Server::Server(device::Runtime& runtime, Access access, std::unique_ptr<Endpoint> endpoint)
    : runtime_(runtime), access_(std::move(access)), endpoint_(std::move(endpoint)) {
  Errands::Install();
  grpc::EnableDefaultHealthCheckService(true);
  // A segment goes to the user who owns the session, so identities have to be users.
  if (endpoint_->is_unix() && !access_.authenticated()) ServeSharedMemory();
  const auto first = endpoint_->is_unix() ? std::optional(geteuid()) : std::nullopt;
  doors_[first] = OpenDoor(first);
  endpoint_->Accept(
      [this](Descriptor socket, std::optional<uid_t> user) { Connect(std::move(socket), user); });
}

Server::~Server() {
  endpoint_ = nullptr;
  shared_memory_ = nullptr;
  runtime_.CloseAll();
  const auto deadline = std::chrono::system_clock::now() + kFarewell;
  for (const auto& [user, door] : doors_) door->server->Shutdown(deadline);
}

void Server::ServeSharedMemory() {
  auto endpoint = Endpoint::ListenAbstract(absl::StrCat("yonder-", device::RandomId()));
  if (!endpoint.ok()) {
    LOG(WARNING) << "no shared memory: " << endpoint.status().message();
    return;
  }
  shared_memory_ = *std::move(endpoint);
  shared_memory_->Accept([this](Descriptor socket, std::optional<uid_t> user) {
    // Anyone can reach an abstract socket; only those whom the real one admits get a thread.
    if (const std::lock_guard lock(mutex_); !doors_.contains(user)) return;
    runtime_.services().pool.Post([&runtime = runtime_, socket = std::move(socket), user] {
      GrantSharedMemory(runtime, socket, *user);
    });
  });
}

std::unique_ptr<Server::Door> Server::OpenDoor(std::optional<uid_t> user) const {
  auto door = std::make_unique<Door>();
  door->service =
      MakeDeviceService(runtime_, access_, user, shared_memory_ ? shared_memory_->address() : "");
  grpc::ServerBuilder builder;
  builder.RegisterService(door->service.get());
  builder.experimental().AddPassiveListener(access_.credentials(), door->listener);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMillis);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMillis);
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", kKeepaliveMillis);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             kShortestPingMillis);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kMaxCallsPerConnection);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  door->server = builder.BuildAndStart();
  if (!door->server) LOG(FATAL) << "gRPC could not start a server";
  door->server->GetHealthCheckService()->SetServingStatus(kServiceName, true);
  if (draining_) door->server->GetHealthCheckService()->Shutdown();
  return door;
}

void Server::Connect(Descriptor socket, std::optional<uid_t> user) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Door>& door = doors_[user];
  if (!door) door = OpenDoor(user);
  std::unique_ptr<GrpcEndpoint> threaded = ServeOnOwnThread(socket);
  const absl::Status accepted = threaded
                                    ? door->listener->AcceptConnectedEndpoint(std::move(threaded))
                                    : door->listener->AcceptConnectedFd(socket.Release());
  LOG_IF(WARNING, !accepted.ok()) << "dropped a connection: " << accepted.message();
}

void Server::BeginDrain() {
  runtime_.BeginDrain();
  const std::lock_guard lock(mutex_);
  draining_ = true;
  for (const auto& [user, door] : doors_) door->server->GetHealthCheckService()->Shutdown();
}

}  // namespace yonder::server
