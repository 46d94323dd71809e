// libFuzzer's entry points. The command line starts `--TARGET CORPUS`, which libFuzzer itself
// reads as a flag to ignore and a folder; CORPUS may also be one input to run again.
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "tests/fuzz/targets.h"

namespace {

bool (*run)(std::string_view) = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer fixes the signature.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  QCHECK_GE(*argc, 3) << "usage: fuzzer --TARGET CORPUS [LIBFUZZER_FLAG]...";
  const std::filesystem::path corpus = (*argv)[2];
  for (const yonder::fuzz::Target& target : yonder::fuzz::AllTargets()) {
    if (absl::StrCat("--", target.name) != (*argv)[1]) continue;
    run = target.run;
    if (!std::filesystem::is_directory(corpus)) break;
    for (size_t i = 0; i < target.seeds.size(); ++i) {
      std::ofstream(corpus / absl::StrCat("seed", i)) << target.seeds[i];
    }
  }
  QCHECK(run != nullptr) << "there is no target " << (*argv)[1];
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  run({reinterpret_cast<const char*>(data), size});
  return 0;
}
