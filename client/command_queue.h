#ifndef YONDER_CLIENT_COMMAND_QUEUE_H_
#define YONDER_CLIENT_COMMAND_QUEUE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "client/command.h"
#include "client/command_graph.h"
#include "client/command_log.h"
#include "client/duplex.h"

namespace yonder::internal {

// Counts the handlers that are running. Thread-safe.
class HandlerCount {
 public:
  void Enter();
  void Leave();
  void AwaitZero();

 private:
  std::mutex mutex_;
  std::condition_variable zero_;
  int count_ = 0;
};

// A session's end of `Submit`: commands go in, and their futures end.
//
// Enqueue only appends, and wakes a sender thread. A caller that goes on to wait flushes on its own
// thread first, so a launch and the read of its result leave in one message, with no thread hop;
// while a caller keeps doing so, the sender is left to doze.
// Frees and acknowledgements, which nobody waits for, leave with the next command or within a
// millisecond. Thread-safe, and no method blocks but Close.
class CommandQueue {
 public:
  // What the daemon is to stop, among the commands up to `through`: one command, one stream's, or
  // all if both are zero.
  struct Cancellation {
    uint64_t command = 0;
    uint64_t stream = 0;
    uint64_t through = 0;
  };

  // `cancel` must not block.
  CommandQueue(std::string session, const v1::Limits& limits,
               std::function<void(Cancellation)> cancel);

  Duplex& duplex() { return duplex_; }
  HandlerCount& handlers() { return handlers_; }
  uint64_t NewHandle() { return next_handle_.fetch_add(1, std::memory_order_relaxed); }

  // All that the request uses and defines must belong to this queue.
  void Enqueue(const std::shared_ptr<Command>& command, std::unique_ptr<Request> request);
  void Free(uint64_t handle, bool small);
  // Answers a HostFunction.
  void Return(uint64_t sequence, const absl::Status& status);
  // Returns how many commands were new.
  uint64_t Flush();
  // The same, by a caller that is about to wait.
  void FlushToWait();
  // The command fails with `reason`, unless it ends first.
  void Cancel(Command& command, const absl::Status& reason);
  // A null `lane` stands for the whole session.
  void Cancel(const Lane* lane);

  bool IsHeld(const Command& command);
  // As in CommandGraph.
  bool BeginWait(Command& waiter, const Command& target);
  void EndWait(Command& waiter, const Command& target);

  // Ends every command with `pending`, and every later one with `later`.
  void Fail(const absl::Status& pending, const absl::Status& later);
  absl::Status failure();
  // Call it once, after Fail.
  void Close() { sender_.join(); }

 private:
  // How soon the log's new contents should leave.
  enum class Urgency { kNone, kSoon, kNow };

  // Runs `change` under the lock, and has any commands that it issues sent as soon as it says.
  template <typename Change>
  void Update(Change change);
  // Counts a command, and returns whether its caller is likely to flush it in a moment.
  bool ExpectsFlush();
  // Unlocks.
  void Raise(Urgency urgency, std::unique_lock<std::mutex>& lock);
  // Pauses while commands keep coming, and returns whether they still do.
  bool Gather(std::unique_lock<std::mutex>& lock);
  void RunSender();
  bool Receive(std::string_view message);

  const std::function<void(Cancellation)> cancel_;
  std::atomic<uint64_t> next_handle_ = 1;
  HandlerCount handlers_;
  Duplex duplex_;

  std::mutex mutex_;
  CommandLog log_;
  CommandGraph graph_;
  uint64_t flushed_ = 0;  // A sequence number.
  Urgency urgency_ = Urgency::kNone;
  // The sender is waiting, and needs a wakeup for this urgency or a higher one.
  std::optional<Urgency> wake_at_;
  // What has been enqueued since the last wait, and whether that wait came right behind its own.
  size_t burst_commands_ = 0;
  Clock::time_point burst_start_;
  bool waits_promptly_ = false;
  std::condition_variable wakeup_;
  std::thread sender_;
};

}  // namespace yonder::internal

#endif  // YONDER_CLIENT_COMMAND_QUEUE_H_
