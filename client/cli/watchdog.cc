#include "client/cli/watchdog.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/text.h"

namespace yonder::cli {
namespace {

// Ample for a live daemon to close a session, and short for someone who has pressed Ctrl-C.
constexpr auto kGrace = std::chrono::seconds(3);
constexpr auto kReadPollPeriod = std::chrono::milliseconds(20);

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  return signals;
}

}  // namespace

Watchdog::Watchdog(absl::Duration timeout) : timeout_(timeout), deadline_(absl::Now() + timeout) {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  thread_ = std::thread([this] { Watch(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    finished_ = true;
  }
  changed_.notify_all();
  pthread_kill(thread_.native_handle(), SIGINT);
  thread_.join();
  stop_ = nullptr;  // This may close a session, whose handlers still use the other members.
}

void Watchdog::OnStop(std::function<void()> stop) {
  const std::lock_guard lock(mutex_);
  stop_.swap(stop);
}

absl::Duration Watchdog::time_left() const {
  return std::max(deadline_ - absl::Now(), absl::ZeroDuration());
}

absl::Status Watchdog::Reason(absl::Duration timeout) const {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoNanoseconds(timeout), [this] { return !reason_.ok(); });
  // The daemon has the deadline too, and may get there before this process's thread does.
  return reason_.ok() && time_left() == absl::ZeroDuration() ? TimedOut() : reason_;
}

absl::StatusOr<Tensor> Watchdog::ReadUntilStopped(
    std::function<absl::StatusOr<Tensor>()> read) const {
  std::packaged_task<absl::StatusOr<Tensor>()> task(std::move(read));
  std::future<absl::StatusOr<Tensor>> value = task.get_future();
  std::thread(std::move(task)).detach();
  while (value.wait_for(kReadPollPeriod) != std::future_status::ready) {
    const std::lock_guard lock(mutex_);
    if (finished_ || !reason_.ok()) return absl::CancelledError("the command has stopped");
  }
  return value.get();
}

void Watchdog::Watch() {
  const sigset_t signals = StopSignals();
  int signal = -1;
  while (signal < 0 && time_left() > absl::ZeroDuration()) {
    const timespec wait = absl::ToTimespec(std::min(time_left(), absl::Hours(24)));
    signal = sigtimedwait(&signals, nullptr, &wait);
  }
  const absl::Status reason = signal < 0 ? TimedOut() : absl::CancelledError("interrupted");

  std::unique_lock lock(mutex_);
  if (finished_) return;
  if (!stop_) {
    ReportError(reason);
    std::_Exit(1);
  }
  reason_ = reason;
  changed_.notify_all();
  const auto end = std::chrono::steady_clock::now() + kGrace;
  const std::future<void> stopping = std::async(std::launch::async, std::exchange(stop_, nullptr));
  const bool returned = changed_.wait_until(lock, end, [this] { return finished_; });
  lock.unlock();
  if (returned && stopping.wait_until(end) == std::future_status::ready) return;
  if (!returned) ReportError(reason);  // Otherwise the command has reported it.
  Note("yonder: gave up waiting for the command to stop");
  std::_Exit(1);
}

absl::Status Watchdog::TimedOut() const {
  return absl::DeadlineExceededError(absl::StrCat(
      "timed out after ", absl::FormatDuration(timeout_), ", the limit set by --timeout"));
}

}  // namespace yonder::cli
