#include "client/command_queue.h"

#include <algorithm>
#include <chrono>

#include "google/protobuf/arena.h"
#include "yonder/v1/device_service.pb.h"

namespace yonder::internal {
namespace {

// How long frees and acknowledgements wait for a command to travel with.
constexpr auto kDoze = std::chrono::milliseconds(1);
// A message costs as much as dozens of commands. So if more come while one that had this many is
// unanswered, the sender lets them gather, for as many pauses as they keep coming through.
constexpr uint64_t kBusyCommands = 4;
constexpr auto kBusyPause = std::chrono::microseconds(150);
constexpr int kMostPauses = 4;
// A wait is prompt if it follows no more commands than this, within this time.
constexpr size_t kPromptCommands = 8;
constexpr auto kPromptTime = std::chrono::microseconds(50);
// The daemon keeps a response until it is acknowledged, so a large one is acknowledged at once.
constexpr size_t kLargeResponse = 64 << 10;

}  // namespace

void HandlerCount::Enter() {
  const std::lock_guard lock(mutex_);
  ++count_;
}

void HandlerCount::Leave() {
  const std::lock_guard lock(mutex_);
  if (--count_ == 0) zero_.notify_all();
}

void HandlerCount::AwaitZero() {
  std::unique_lock lock(mutex_);
  zero_.wait(lock, [this] { return count_ == 0; });
}

CommandQueue::CommandQueue(std::string session, const v1::Limits& limits,
                           std::function<void(Cancellation)> cancel)
    : cancel_(std::move(cancel)),
      duplex_("Submit", {.restart =
                             [this] {
                               const std::lock_guard lock(mutex_);
                               return log_.Restart();
                             },
                         .next =
                             [this] {
                               const std::lock_guard lock(mutex_);
                               return log_.NextMessage();
                             },
                         .receive = std::bind_front(&CommandQueue::Receive, this)}),
      log_(std::move(session), limits.handles()),
      graph_(limits, log_),
      sender_(&CommandQueue::RunSender, this) {}

template <typename Change>
void CommandQueue::Update(Change change) {
  Aftermath aftermath;
  std::unique_lock lock(mutex_);
  const uint64_t sequence = log_.last_sequence();
  const auto deadline = graph_.next_deadline();
  const Urgency urgency = change(aftermath);
  if (graph_.next_deadline() != deadline) {
    Raise(Urgency::kNow, lock);
  } else if (log_.last_sequence() != sequence) {
    Raise(urgency, lock);
  }
}

bool CommandQueue::ExpectsFlush() {
  if (burst_commands_++ == 0) burst_start_ = Clock::now();
  const bool dozing = wake_at_ == Urgency::kNow;
  return waits_promptly_ && dozing && burst_commands_ <= kPromptCommands;
}

void CommandQueue::Raise(Urgency urgency, std::unique_lock<std::mutex>& lock) {
  urgency_ = std::max(urgency_, urgency);
  const bool wake = wake_at_.has_value() && urgency >= *wake_at_;
  if (wake) wake_at_.reset();
  lock.unlock();
  if (wake) wakeup_.notify_one();
}

void CommandQueue::Enqueue(const std::shared_ptr<Command>& command,
                           std::unique_ptr<Request> request) {
  Update([&](Aftermath& aftermath) {
    graph_.Add(command, std::move(request), aftermath);
    return ExpectsFlush() ? Urgency::kSoon : Urgency::kNow;
  });
}

void CommandQueue::Free(uint64_t handle, bool small) {
  std::unique_lock lock(mutex_);
  if (!graph_.failure().ok()) return;
  log_.Free(handle, small);
  Raise(Urgency::kSoon, lock);
}

void CommandQueue::Return(uint64_t sequence, const absl::Status& status) {
  {
    const std::lock_guard lock(mutex_);
    if (graph_.IsInFlight(sequence)) log_.Return(sequence, status);
  }
  Flush();
}

uint64_t CommandQueue::Flush() {
  std::unique_lock lock(mutex_);
  urgency_ = Urgency::kNone;
  if (!log_.Seal()) return 0;
  const uint64_t commands = log_.last_sequence() - flushed_;
  flushed_ += commands;
  lock.unlock();
  duplex_.Flush();
  return commands;
}

void CommandQueue::FlushToWait() {
  {
    const std::lock_guard lock(mutex_);
    if (const size_t commands = std::exchange(burst_commands_, 0); commands > 0) {
      waits_promptly_ = commands <= kPromptCommands && Clock::now() - burst_start_ <= kPromptTime;
    }
  }
  Flush();
}

bool CommandQueue::Gather(std::unique_lock<std::mutex>& lock) {
  for (int pauses = 0; pauses < kMostPauses; ++pauses) {
    const uint64_t before = log_.last_sequence();
    lock.unlock();
    std::this_thread::sleep_for(kBusyPause);
    lock.lock();
    if (log_.last_sequence() == before) return false;
  }
  return true;
}

void CommandQueue::RunSender() {
  std::unique_lock lock(mutex_);
  // Returns whether it was woken.
  const auto wait = [&](Urgency wake_at, Clock::time_point until) {
    wake_at_ = wake_at;
    until = std::min(until, graph_.next_deadline().value_or(until));
    const bool woken = wakeup_.wait_until(lock, until, [this] { return !wake_at_.has_value(); });
    wake_at_.reset();
    return woken;
  };
  uint64_t sent = 0;
  bool flooded = false;  // Commands were still coming when the last message left.
  while (graph_.failure().ok()) {
    if (urgency_ != Urgency::kNow) {
      // Dozing after all activity spares a busy caller's frees the cost of waking this thread.
      if (wait(Urgency::kNow, Clock::now() + kDoze)) continue;
      if (urgency_ == Urgency::kNone &&
          wait(Urgency::kSoon, Clock::now() + std::chrono::hours(1))) {
        flooded = false;
        continue;
      }
    }
    const bool unanswered = graph_.in_flight() > log_.last_sequence() - flushed_;
    flooded = (flooded || (unanswered && sent >= kBusyCommands)) && Gather(lock);
    const bool timed = graph_.next_deadline().has_value();
    lock.unlock();
    if (timed) {
      Update([this](Aftermath& aftermath) {
        graph_.Expire(aftermath);
        return Urgency::kNow;
      });
    }
    sent = Flush();
    lock.lock();
  }
}

bool CommandQueue::Receive(std::string_view message) {
  google::protobuf::Arena arena;
  auto* response = google::protobuf::Arena::Create<v1::SubmitResponse>(&arena);
  if (!response->ParseFromString(message)) return false;

  std::vector<std::pair<std::shared_ptr<Command>, uint64_t>> reached;
  Aftermath aftermath;
  std::unique_lock lock(mutex_);
  if (!log_.Accept(response->number())) return true;
  const uint64_t issued = log_.last_sequence();
  for (v1::Completion& completion : *response->mutable_completions()) {
    graph_.Complete(completion.sequence(), &completion, aftermath);
  }
  for (const uint64_t sequence : response->succeeded()) {
    graph_.Complete(sequence, nullptr, aftermath);
  }
  bool urgent = log_.last_sequence() != issued || message.size() >= kLargeResponse;
  for (const uint64_t sequence : response->reached()) {
    if (std::shared_ptr<Command> command = graph_.Reach(sequence)) {
      reached.emplace_back(std::move(command), sequence);
    } else {
      urgent = true;
    }
  }
  Raise(urgent ? Urgency::kNow : Urgency::kSoon, lock);
  for (const auto& [command, sequence] : reached) command->OnReached(sequence);
  return true;
}

void CommandQueue::Cancel(Command& command, const absl::Status& reason) {
  Update([&](Aftermath& aftermath) {
    const uint64_t sequence = graph_.Cancel(command, reason, aftermath);
    if (sequence != 0) cancel_({.command = sequence, .through = sequence});
    return Urgency::kNow;
  });
}

void CommandQueue::Cancel(const Lane* lane) {
  Update([&](Aftermath& aftermath) {
    if (lane == nullptr ? graph_.in_flight() > 0 : lane->load.commands > 0) {
      cancel_({.stream = lane == nullptr ? 0 : lane->handle, .through = log_.last_sequence()});
    }
    graph_.CancelHeld(lane, aftermath);
    return Urgency::kNow;
  });
}

bool CommandQueue::IsHeld(const Command& command) {
  const std::lock_guard lock(mutex_);
  return CommandGraph::IsHeld(command);
}

bool CommandQueue::BeginWait(Command& waiter, const Command& target) {
  const std::lock_guard lock(mutex_);
  return CommandGraph::BeginWait(waiter, target);
}

void CommandQueue::EndWait(Command& waiter, const Command& target) {
  const std::lock_guard lock(mutex_);
  CommandGraph::EndWait(waiter, target);
}

void CommandQueue::Fail(const absl::Status& pending, const absl::Status& later) {
  Aftermath aftermath;
  std::unique_lock lock(mutex_);
  graph_.Fail(pending, later, aftermath);
  Raise(Urgency::kNow, lock);
}

absl::Status CommandQueue::failure() {
  const std::lock_guard lock(mutex_);
  return graph_.failure();
}

}  // namespace yonder::internal
