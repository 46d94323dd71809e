// The daemon. Started as `yonderd --worker`, it is instead one of the daemon's compile workers.
#include <semaphore.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "device/runtime.h"
#include "device/xla/backends.h"
#include "server/flags.h"
#include "server/metrics.h"
#include "server/server.h"
#include "yonder/status_macros.h"

namespace yonder::server {
namespace {

constexpr char kWorkerFlag[] = "--worker";
// A draining daemon waits this long for an idle client to fetch its results or queue more work.
constexpr absl::Duration kQuiet = absl::Milliseconds(250);

sem_t stop_requests;

void HandleSignals() {
  sem_init(&stop_requests, 0, 0);
  for (const int stop : {SIGTERM, SIGINT}) std::signal(stop, [](int) { sem_post(&stop_requests); });
  // A closed pipe and a file size limit are errors of one write, and no reason to die.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

// Each client takes two connections, and the usual soft limit is 1024.
void AllowAllDescriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status CheckExposure(const Flags& flags, const Access& access) {
  YONDER_ASSIGN_OR_RETURN(const bool local, IsLocalAddress(flags.listen));
  if (!local && !flags.insecure && !(access.encrypted() && access.authenticated())) {
    return absl::InvalidArgumentError(
        absl::StrCat(flags.listen,
                     " is beyond loopback: give --tls-cert and --tls-key with --token-file or "
                     "--tls-client-ca, or else --insecure"));
  }
  if (flags.metrics.empty()) return absl::OkStatus();
  YONDER_ASSIGN_OR_RETURN(const bool local_metrics, IsLocalAddress(flags.metrics));
  if (!local_metrics && !flags.insecure) {
    return absl::InvalidArgumentError(absl::StrCat(
        flags.metrics, " is beyond loopback, and metrics are plain HTTP: that takes --insecure"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<device::DiskCache>> OpenCache(const Flags& flags) {
  if (!flags.cache) return nullptr;
  auto cache = device::DiskCache::Open(*flags.cache);
  if (cache.ok() || flags.cache_chosen || absl::IsInvalidArgument(cache.status())) return cache;
  LOG(WARNING) << "running without a disk cache: " << cache.status().message();
  return nullptr;
}

absl::StatusOr<std::unique_ptr<device::Backend>> MakeBackend(const Flags& flags) {
  device::WorkerOptions workers = flags.workers;
  // This is still the daemon's own version after an upgrade has replaced the file.
  workers.command = {"/proc/self/exe", kWorkerFlag};
  return flags.plugin.path.empty() ? device::MakeCpuBackend(flags.cpu, workers)
                                   : device::MakePluginBackend(flags.plugin, workers);
}

// Returns when the sessions have gone quiet, at the deadline, or on a second signal.
void Drain(const device::Runtime& runtime, absl::Duration patience) {
  const absl::Time deadline = absl::Now() + patience;
  const auto interrupted = [] {
    const timespec until = absl::ToTimespec(absl::Now() + absl::Milliseconds(20));
    return sem_timedwait(&stop_requests, &until) == 0;
  };
  for (absl::Time busy = absl::InfinitePast(); absl::Now() < deadline;) {
    if (runtime.IsBusy(kQuiet)) busy = absl::Now();
    if (runtime.GetStats().sessions() == 0 || absl::Now() - busy > kQuiet || interrupted()) return;
  }
  LOG_IF(WARNING, runtime.IsBusy(absl::ZeroDuration())) << "cancelling the work that is left";
}

// Returns only if it cannot start.
absl::Status Serve(const Flags& flags) {
  YONDER_ASSIGN_OR_RETURN(Access access, Access::Load(flags.access));
  YONDER_RETURN_IF_ERROR(CheckExposure(flags, access));
  YONDER_ASSIGN_OR_RETURN(auto endpoint, Endpoint::Listen(flags.listen, flags.socket_group));
  YONDER_ASSIGN_OR_RETURN(auto cache, OpenCache(flags));
  YONDER_ASSIGN_OR_RETURN(auto backend, MakeBackend(flags));
  device::Runtime runtime(std::move(backend), std::move(cache), flags.runtime);

  std::unique_ptr<MetricsEndpoint> metrics;
  if (!flags.metrics.empty()) {
    YONDER_ASSIGN_OR_RETURN(
        metrics, MetricsEndpoint::Start(flags.metrics, [&] { return runtime.GetStats(); }));
  }
  {
    const std::string address = endpoint->address();
    Server server(runtime, std::move(access), std::move(endpoint));
    std::cout << "listening on " << address << "\n";
    if (metrics) std::cout << "metrics on " << metrics->address() << "\n";
    std::cout.flush();

    while (sem_wait(&stop_requests) != 0) {
    }
    server.BeginDrain();
    Drain(runtime, flags.drain);
  }
  // Nothing needs saving, and the runtime's destructor would wait for a long kernel to finish.
  std::quick_exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace yonder::server

int main(int argc, char** argv) {
  using namespace yonder::server;  // NOLINT(google-build-using-namespace)
  if (argc == 2 && std::string_view(argv[1]) == kWorkerFlag) return yonder::device::WorkerMain();

  const std::variant<Flags, int> flags = ParseFlags(argc, argv);
  if (const int* status = std::get_if<int>(&flags)) return *status;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  HandleSignals();
  AllowAllDescriptors();
  const absl::Status failure = Serve(std::get<Flags>(flags));
  std::cerr << "yonderd: " << failure.message() << "\n";
  return EXIT_FAILURE;
}
