// TensorFlow's libraries announce themselves on standard error while they load, which is before
// `main` could ask them not to. So standard error is closed to them for that time: the loader runs
// a program's preinit functions before any library's initialisers, and its constructors after all.
#include <fcntl.h>
#include <unistd.h>

namespace yonder::device {
namespace {

int saved_stderr = -1;

void MuteStderr() {
  const int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
  if (null < 0) return;
  saved_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  if (saved_stderr >= 0) dup2(null, STDERR_FILENO);
  close(null);
}

[[gnu::used, gnu::section(".preinit_array")]] void (*const kMuteStderr)() = MuteStderr;

[[gnu::constructor(101)]] void RestoreStderr() {
  if (saved_stderr < 0) return;
  dup2(saved_stderr, STDERR_FILENO);
  close(saved_stderr);
}

}  // namespace
}  // namespace yonder::device
