#ifndef YONDER_DEVICE_CONTEXT_H_
#define YONDER_DEVICE_CONTEXT_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "device/cluster.h"
#include "device/handles.h"
#include "device/host_port.h"
#include "device/ledger.h"
#include "device/scheduler.h"
#include "device/services.h"

namespace yonder::device {

// One session's state, as its operations see it. What is not constant is guarded by the
// scheduler's lock.
struct Context {
  Context(Services& shared, uint64_t number, std::string caller,
          const v1::OpenSessionRequest& request)
      : services(shared),
        identity(std::move(caller)),
        resumable(request.resumable()),
        readable_tensors(request.readable_tensors()),
        memory(std::make_shared<Account>(shared.memory, identity, "session_memory_bytes",
                                         shared.limits.session_memory_bytes())),
        programs(std::make_shared<Account>(shared.programs, identity, "session_program_bytes",
                                           shared.limits.session_program_bytes())),
        scheduler(shared, number, identity, resumable),
        handles(shared.limits),
        host(scheduler) {}

  // How to run work on this many bytes of device memory.
  Operation::Step StepFor(uint64_t bytes) const {
    constexpr uint64_t kBriefBytes = 256 << 10;  // Copied in the time that a thread takes to wake.
    return services.backend->info().host_memory && bytes <= kBriefBytes
               ? Operation::Step::kRunBriefly
               : Operation::Step::kRun;
  }

  Services& services;
  const std::string identity;
  const bool resumable;
  const bool readable_tensors;
  const std::shared_ptr<Account> memory;
  const std::shared_ptr<Account> programs;
  Scheduler scheduler;
  Handles handles;
  HostPort host;
  // By the op and its arguments' shapes.
  absl::flat_hash_map<std::string, std::shared_ptr<Cluster>> op_clusters;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_CONTEXT_H_
