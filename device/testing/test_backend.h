#ifndef YONDER_DEVICE_TESTING_TEST_BACKEND_H_
#define YONDER_DEVICE_TESTING_TEST_BACKEND_H_

#include <atomic>
#include <memory>

#include "device/backend.h"

namespace yonder::device {

// Lets a test hold and watch the compiler.
struct CompilerGate {
  std::atomic<bool> open = true;  // While false, compiles to native code wait.
  std::atomic<int> waiting = 0;
};

// A backend with two devices that needs no XLA. Its programs work on s64 scalars, and a program's
// source is one of these names, optionally followed by a space and a number n:
//
//   mix       (a, b) -> 31a + b, modulo 1000003
//   slow_mix  the same, but not brief, so it runs on the pool
//   next      (a) -> a + 1, aliased to a
//   fail      (a) -> an error, aliased to a
//   spin      () -> (), once it is cancelled
//   count     () -> (), and sends 0 to n - 1 on channel 1
//   sum       () -> the sum of n values received on channel 2
//   ask       (a) -> the value received on channel 2, after sending a on channel 1; aliased to a
//   same      (any shape) -> a copy; a cluster, which fails to compile to native code for 13 bytes
std::unique_ptr<Backend> MakeTestBackend(std::shared_ptr<CompilerGate> gate = nullptr);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_TESTING_TEST_BACKEND_H_
