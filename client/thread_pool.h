// The threads on which the library runs whatever may block: handlers, callbacks and transfers.
#ifndef YONDER_CLIENT_THREAD_POOL_H_
#define YONDER_CLIENT_THREAD_POOL_H_

#include <deque>
#include <memory>
#include <mutex>

#include "absl/functional/any_invocable.h"
#include "yonder/tensor.h"

namespace yonder::internal {

using Task = absl::AnyInvocable<void() &&>;

// Runs `task` soon, on a pool that all clients share. The pool grows while its threads are blocked,
// so no task waits for another to return, and it shrinks to nothing when idle.
void RunOnPool(Task task);

// The destructor of a user's object may block, or close the client. These two keep it off the
// network threads and out of the library's locks.
template <typename T>
void DropOnPool(T object) {
  RunOnPool([object = std::move(object)] {});
}
// The same value, which is safe to drop anywhere.
Tensor Detach(Tensor tensor);

// Starts tasks on the pool in order, no more than `width` at a time. Thread-safe.
class TaskQueue : public std::enable_shared_from_this<TaskQueue> {
 public:
  explicit TaskQueue(int width) : vacancies_(width) {}

  void Add(Task task);

 private:
  void Drain();

  std::mutex mutex_;
  std::deque<Task> tasks_;
  int vacancies_;
};

}  // namespace yonder::internal

#endif  // YONDER_CLIENT_THREAD_POOL_H_
