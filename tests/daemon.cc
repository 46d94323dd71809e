#include "tests/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_split.h"

namespace yonder::test {
namespace {

std::string Environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

// Returns what it has if the line does not come.
std::string ReadLine(int descriptor) {
  constexpr int kPatienceMillis = 60'000;
  std::string line;
  pollfd readable = {descriptor, POLLIN, 0};
  char next = 0;
  while (poll(&readable, 1, kPatienceMillis) == 1 && read(descriptor, &next, 1) == 1 &&
         next != '\n') {
    line += next;
  }
  return line;
}

}  // namespace

TempFolder::TempFolder() {
  std::string pattern = "/tmp/yonder-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Daemon::Daemon(std::vector<std::string> flags) : flags_(std::move(flags)) {
  const std::string extra = Environment("YONDER_TEST_DAEMON_FLAGS", "");
  for (const std::string_view flag : absl::StrSplit(extra, ' ', absl::SkipEmpty())) {
    flags_.emplace_back(flag);
  }
  if (std::ranges::count(flags_, "--cache-dir") + std::ranges::count(flags_, "--no-cache") == 0) {
    flags_.insert(flags_.end(), {"--cache-dir", folder_ / "cache"});
  }
  std::string address = "unix:" + folder_ / "socket";
  if (const auto listen = std::ranges::find(flags_, "--listen"); listen != flags_.end()) {
    address = listen[1];
    flags_.erase(listen, listen + 2);
  }
  Start(address);
}

void Daemon::Start(const std::string& address) {
  std::vector<std::string> words = {Environment("YONDERD", "server/yonderd"), "--listen", address};
  words.insert(words.end(), flags_.begin(), flags_.end());
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  std::array<int, 2> output;
  if (pipe2(output.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot make a pipe");
  process_ = fork();
  if (process_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output[1], STDOUT_FILENO);
    execv(arguments[0], arguments.data());
    _exit(EXIT_FAILURE);
  }
  close(output[1]);
  const std::string line = ReadLine(output[0]);
  close(output[0]);

  constexpr std::string_view kReady = "listening on ";
  if (!line.starts_with(kReady)) {
    Kill();
    throw std::runtime_error(words[0] + " did not start; set YONDERD to its path");
  }
  address_ = line.substr(kReady.size());
}

void Daemon::Kill() {
  if (process_ <= 0) return;
  kill(process_, SIGKILL);
  waitpid(std::exchange(process_, 0), nullptr, 0);
}

void Daemon::Restart() {
  Kill();
  Start(address_);
}

}  // namespace yonder::test
