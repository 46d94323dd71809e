#include "client/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <system_error>
#include <thread>
#include <vector>

namespace yonder::internal {
namespace {

constexpr auto kIdleLifetime = std::chrono::seconds(5);
// Beyond this many threads the pool grows slowly, so that a burst of callbacks that contend for one
// lock does not get a thread each.
constexpr int kEagerThreads = 128;
constexpr auto kGrowthPause = std::chrono::milliseconds(1);

// While tasks are queued, exactly one thread is on its way to them. It recruits the next before it
// runs its own, in case that blocks.
class Pool {
 public:
  void Run(Task task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    Recruit(lock);
  }

 private:
  struct Sleeper {
    std::condition_variable wakeup;
    bool recruited = false;
  };

  // Unlocks.
  void Recruit(std::unique_lock<std::mutex>& lock) {
    std::shared_ptr<Sleeper> sleeper;
    if (!tasks_.empty() && !recruiting_) {
      recruiting_ = true;
      if (sleepers_.empty()) {
        Spawn();
      } else {
        // The most recent, whose stack is warm; the others can then expire.
        sleeper = std::move(sleepers_.back());
        sleepers_.pop_back();
        sleeper->recruited = true;
      }
    }
    lock.unlock();
    if (sleeper != nullptr) sleeper->wakeup.notify_one();
  }

  void Spawn() {
    try {
      std::thread(&Pool::Work, this, threads_ >= kEagerThreads).detach();
      ++threads_;
    } catch (const std::system_error&) {
      if (threads_ == 0) throw;
      recruiting_ = false;  // The tasks wait for a thread that there is.
    }
  }

  void Work(bool pause) {
    if (pause) std::this_thread::sleep_for(kGrowthPause);
    const auto self = std::make_shared<Sleeper>();
    std::unique_lock lock(mutex_);
    do {
      recruiting_ = false;
      while (!tasks_.empty()) {
        {
          Task task = std::move(tasks_.front());
          tasks_.pop_front();
          Recruit(lock);
          std::move(task)();
        }
        lock.lock();
      }
      self->recruited = false;
      sleepers_.push_back(self);
    } while (self->wakeup.wait_for(lock, kIdleLifetime, [&] { return self->recruited; }));
    std::erase(sleepers_, self);
    --threads_;
  }

  std::mutex mutex_;
  std::deque<Task> tasks_;
  std::vector<std::shared_ptr<Sleeper>> sleepers_;
  int threads_ = 0;
  bool recruiting_ = false;
};

}  // namespace

void RunOnPool(Task task) {
  static Pool* const pool = new Pool;  // Never destroyed: its threads may outlive main.
  pool->Run(std::move(task));
}

Tensor Detach(Tensor tensor) {
  constexpr size_t kCheaperToCopy = 4096;
  if (tensor.bytes().size() <= kCheaperToCopy) {
    return *Tensor::FromBytes(tensor.shape(), tensor.bytes());
  }
  const std::shared_ptr<const Tensor> owner(new Tensor(std::move(tensor)), [](const Tensor* last) {
    DropOnPool(std::unique_ptr<const Tensor>(last));
  });
  return *Tensor::Borrow(owner->shape(), owner->bytes(), owner);
}

void TaskQueue::Add(Task task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  if (vacancies_ == 0) return;
  --vacancies_;
  RunOnPool([self = shared_from_this()] { self->Drain(); });
}

void TaskQueue::Drain() {
  while (true) {
    Task task;
    {
      const std::lock_guard lock(mutex_);
      if (tasks_.empty()) {
        ++vacancies_;
        return;
      }
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    std::move(task)();
  }
}

}  // namespace yonder::internal
