// gRPC hands each completion to its thread pool, and each hand-over wakes a thread. For a small
// message that takes longer than all the work. This lets a thread keep what it causes to itself.
#ifndef YONDER_SERVER_ERRANDS_H_
#define YONDER_SERVER_ERRANDS_H_

#include <deque>

#include "absl/functional/any_invocable.h"

namespace yonder::server {

// While this lives, whatever gRPC would hand over from this thread waits here instead. So the
// thread must not block while there is any.
class Errands {
 public:
  // Call it before gRPC's first use in the process. Without it, nothing ever waits here.
  static void Install();

  Errands();
  Errands(const Errands&) = delete;
  // Runs those that are left.
  ~Errands();

  bool empty() const { return queue_.empty(); }
  // Runs enough of them to answer a message. Each may bring more, without end.
  void RunSome();

 private:
  class Engine;

  std::deque<absl::AnyInvocable<void()>> queue_;
};

}  // namespace yonder::server

#endif  // YONDER_SERVER_ERRANDS_H_
