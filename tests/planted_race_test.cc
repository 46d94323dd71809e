// The shim and the options that quieten ThreadSanitizer about prebuilt libraries must not blind it.
#include <cstdlib>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "gtest/gtest.h"

namespace yonder::test {
namespace {

// Two threads add to one counter, each under the mutex that it is given.
void CountAndExit(absl::Mutex& first, absl::Mutex& second) {
  int counter = 0;
  const auto count = [&counter](absl::Mutex* mutex) {
    for (int i = 0; i < 1000; ++i) {
      const absl::MutexLock lock(*mutex);
      ++counter;
    }
  };
  std::thread other(count, &first);
  count(&second);
  other.join();
  std::exit(EXIT_SUCCESS);
}

TEST(ThreadSanitizerDeathTest, CatchesAPlantedRaceAndAcceptsItsCure) {
  absl::Mutex one;
  EXPECT_EXIT(CountAndExit(one, one), testing::ExitedWithCode(EXIT_SUCCESS), "");
#ifdef __SANITIZE_THREAD__
  absl::Mutex another;
  EXPECT_DEATH(CountAndExit(one, another), "data race");
#else
  GTEST_SKIP() << "the race shows only under --config=tsan";
#endif
}

}  // namespace
}  // namespace yonder::test
