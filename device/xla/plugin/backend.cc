#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "device/xla/backends.h"
#include "device/xla/evaluated_executable.h"
#include "device/xla/plugin/abandonable.h"
#include "device/xla/plugin/callbacks.h"
#include "device/xla/plugin/executable.h"
#include "device/xla/plugin/memory.h"
#include "device/xla/worker_pool.h"
#include "proto/wire.h"
#include "yonder/status_macros.h"
#include "yonder/version.h"

namespace yonder::device {
namespace {

// Raise this with any change to what the worker makes of a program, or to `PluginCode`.
constexpr int kCodeRevision = 1;

// Load follows Compile at once, unless the client has gone. So few programs wait between the two.
constexpr size_t kMostUnloadedPrograms = 32;

BackendInfo DescribeBackend(const std::shared_ptr<const Plugin>& plugin,
                            const PluginOptions& options) {
  BackendInfo info;
  info.version =
      wire::Presentable(absl::StrCat("PJRT plugin ", plugin->platform(), " ", plugin->version()));
  std::error_code ignored;
  info.cache_tag = absl::StrCat(
      info.version, "; yonder ", kVersion, "; code ", kCodeRevision, "; size ",
      std::filesystem::file_size(options.path, ignored), "; written ",
      std::filesystem::last_write_time(options.path, ignored).time_since_epoch().count(),
      "; options ", absl::StrJoin(options.options, ",", absl::PairFormatter("=")));
  for (const char* variable : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    if (const char* flags = std::getenv(variable)) absl::StrAppend(&info.cache_tag, "; ", flags);
  }
  for (const Plugin::Device& each : plugin->devices()) {
    v1::Device& device = info.devices.emplace_back();
    device.set_id(info.devices.size() - 1);
    device.set_platform(wire::Presentable(plugin->platform()));
    device.set_kind(wire::Presentable(each.kind));
    absl::StrAppend(&info.cache_tag, "; device ", each.id, " ", each.kind);
  }
  // Streams never overlap on a device, and PJRT cannot stop a loop.
  info.capabilities.set_ordered_channels(HasStrictCallbacks(*plugin));
  info.capabilities.set_failing_transfers(HasStrictCallbacks(*plugin));
  info.capabilities.set_stored_executables(PluginProgram::CanBeStored(plugin));
  wire::ToProto(options.host_timeout, info.capabilities.mutable_recv_timeout());
  return info;
}

// Runs a program on the evaluator, in a worker, and puts its outputs on the device.
class EvaluatedOnHost final : public Executable {
 public:
  EvaluatedOnHost(std::shared_ptr<const Plugin> plugin, std::unique_ptr<Executable> evaluated)
      : plugin_(std::move(plugin)), evaluated_(std::move(evaluated)) {}

  bool brief() const override { return false; }

  absl::StatusOr<Outputs> Run(const RunRequest& request) const override {
    YONDER_ASSIGN_OR_RETURN(Outputs outputs, evaluated_->Run(request));
    for (std::unique_ptr<Memory>& output : outputs) {
      if (output == nullptr) continue;
      YONDER_ASSIGN_OR_RETURN(const HostView view, output->View());
      YONDER_ASSIGN_OR_RETURN(
          output, PluginMemory::Upload(plugin_, request.devices[0], output->shape(), view.bytes));
    }
    return outputs;
  }

 private:
  const std::shared_ptr<const Plugin> plugin_;
  const std::unique_ptr<Executable> evaluated_;
};

// Workers check programs and never open the plugin, which may want its devices to itself. So the
// plugin's compiler runs in this process.
class PluginBackend final : public Backend {
 public:
  PluginBackend(std::shared_ptr<const Plugin> plugin, const PluginOptions& options,
                std::shared_ptr<WorkerPool> workers, absl::Duration compile_time)
      : plugin_(std::move(plugin)),
        info_(DescribeBackend(plugin_, options)),
        workers_(std::move(workers)),
        compile_time_(compile_time) {}

  const BackendInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Staging>> Stage(int device, const Shape& shape) override {
    return PluginMemory::Stage(plugin_, device, shape);
  }

  absl::StatusOr<std::unique_ptr<Memory>> Copy(const Memory& source, int device) override {
    return static_cast<const PluginMemory&>(source).CopyTo(device);
  }

  absl::StatusOr<Artifact> Compile(const CompileJob& job, std::string_view source,
                                   const Cancellation& cancellation) override {
    const absl::Time deadline = absl::Now() + compile_time_;
    CompileTask task;
    *task.mutable_job() = job;
    if (job.goal() == CompileJob::EVALUATION && job.options().devices().empty()) {
      // A program that the evaluator cannot run is compiled after all.
      absl::StatusOr<Artifact> artifact = PrepareEvaluation(task, source, cancellation);
      if (artifact.ok()) return artifact;
    }
    task.set_platform(plugin_->platform());
    YONDER_ASSIGN_OR_RETURN(Artifact artifact, workers_->Compile(task, source, cancellation));
    if (!artifact.description().compiled()) return artifact;

    YONDER_ASSIGN_OR_RETURN(const std::shared_ptr<PluginCode> code, ParseCode(artifact));
    YONDER_ASSIGN_OR_RETURN(
        auto program,
        RunAbandonably(
            [plugin = plugin_, code, devices = FirstDevices(artifact.description())] {
              return PluginProgram::Compile(plugin, *code, devices);
            },
            [&] { return absl::Now() < deadline ? cancellation.status() : TooSlow(); }));
    artifact.set_compiled_instead(job.goal() == CompileJob::EVALUATION);
    program->Measure(*artifact.mutable_description());
    if (info_.capabilities.stored_executables()) {
      // Without it, Load compiles again.
      code->set_executable(program->Serialize().value_or(""));
    }
    code->set_ticket(Deposit(std::move(program)));
    artifact.set_code(code->SerializeAsString());
    return artifact;
  }

  absl::StatusOr<std::unique_ptr<Executable>> Load(const Artifact& artifact) override {
    const v1::ProgramDescription& description = artifact.description();
    YONDER_ASSIGN_OR_RETURN(std::shared_ptr<PluginCode> code, ParseCode(artifact));
    if (!code->evaluated().empty()) {
      return std::make_unique<EvaluatedOnHost>(
          plugin_, std::make_unique<EvaluatedExecutable>(workers_, description, code->evaluated()));
    }
    const std::string stored = std::exchange(*code->mutable_executable(), "");
    PluginProgram::Result program = Withdraw(code->ticket());
    if (!program.ok() && !stored.empty()) program = PluginProgram::Deserialize(plugin_, stored);
    if (!program.ok()) program = PluginProgram::Compile(plugin_, *code, FirstDevices(description));
    YONDER_RETURN_IF_ERROR(program.status());
    return std::make_unique<PluginExecutable>(plugin_, turnstile_, description, std::move(code),
                                              *std::move(program));
  }

 private:
  using Unloaded = std::pair<uint64_t, std::shared_ptr<const PluginProgram>>;

  static absl::StatusOr<std::shared_ptr<PluginCode>> ParseCode(const Artifact& artifact) {
    auto code = std::make_shared<PluginCode>();
    if (code->ParseFromString(artifact.code())) return code;
    return absl::InvalidArgumentError("the artifact has no code for a plugin");
  }

  absl::Status TooSlow() const {
    return absl::ResourceExhaustedError(absl::StrCat("the plugin's compiler spent more than ",
                                                     compile_time_,
                                                     " on this program (limit compile_seconds)"));
  }

  // The evaluator takes the same program on every backend.
  absl::StatusOr<Artifact> PrepareEvaluation(CompileTask& task, std::string_view source,
                                             const Cancellation& cancellation) {
    task.mutable_cpu()->set_threads(1);
    YONDER_ASSIGN_OR_RETURN(Artifact artifact, workers_->Compile(task, source, cancellation));
    if (!artifact.description().compiled()) return artifact;
    CpuCode made;
    if (!made.ParseFromString(artifact.code()) || !made.has_evaluated()) {
      return absl::UnimplementedError("the evaluator cannot run this program");
    }
    PluginCode code;
    code.set_evaluated(std::move(*made.mutable_evaluated()));
    artifact.set_code(code.SerializeAsString());
    return artifact;
  }

  // Keeps a program for Load, which otherwise would have to deserialize it or compile it again.
  // The ticket is random, because it may come back from the disk cache of another process.
  uint64_t Deposit(std::shared_ptr<const PluginProgram> program) {
    const std::lock_guard lock(mutex_);
    if (unloaded_.size() == kMostUnloadedPrograms) unloaded_.pop_front();
    return unloaded_.emplace_back(absl::Uniform<uint64_t>(random_), std::move(program)).first;
  }

  PluginProgram::Result Withdraw(uint64_t ticket) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(unloaded_, ticket, &Unloaded::first);
    if (found == unloaded_.end()) return absl::NotFoundError("no such ticket");
    std::shared_ptr<const PluginProgram> program = std::move(found->second);
    unloaded_.erase(found);
    return program;
  }

  const std::shared_ptr<const Plugin> plugin_;
  const BackendInfo info_;
  const std::shared_ptr<WorkerPool> workers_;
  const absl::Duration compile_time_;
  const std::shared_ptr<Turnstile> turnstile_ = std::make_shared<Turnstile>();

  std::mutex mutex_;
  absl::BitGen random_;
  std::deque<Unloaded> unloaded_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> MakePluginBackend(const PluginOptions& options,
                                                           const WorkerOptions& workers) {
  YONDER_ASSIGN_OR_RETURN(auto plugin, Plugin::Open(options));
  YONDER_ASSIGN_OR_RETURN(auto pool, WorkerPool::Start(workers));
  return std::make_unique<PluginBackend>(std::move(plugin), options, std::move(pool),
                                         workers.compile_time);
}

}  // namespace yonder::device
