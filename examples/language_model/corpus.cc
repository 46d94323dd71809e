#include "examples/language_model/corpus.h"

#include <cerrno>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace language_model {
namespace {

// Far more than one run can look at.
constexpr size_t kMaxBytes = size_t{64} << 20;

}  // namespace

absl::StatusOr<Corpus> Corpus::Read(std::span<const std::string> paths) {
  Corpus corpus;
  std::string& text = corpus.text_;
  const auto separate = [&] {
    if (!text.empty() && text.back() != ' ') text.push_back(' ');
  };
  for (const std::string& path : paths) {
    std::ifstream file(path, std::ios::binary);
    for (char c; text.size() < kMaxBytes && file.get(c);) {
      if (c == '\0') {
        return absl::InvalidArgumentError(absl::StrCat(
            path, " is not UTF-8 text: it holds a zero byte, as binary and UTF-16 files do"));
      }
      if (c == ' ' || absl::ascii_iscntrl(c)) {
        separate();
      } else {
        text.push_back(c);
      }
    }
    if (const int error = errno; !file && !file.eof()) {
      return absl::ErrnoToStatus(error, "cannot read " + path);
    }
    separate();
  }
  if (text.empty()) {
    return absl::InvalidArgumentError("there is no text in " + absl::StrJoin(paths, ", "));
  }
  return corpus;
}

std::vector<uint8_t> Corpus::Slice(size_t start, size_t length) const {
  std::vector<uint8_t> slice(length);
  for (size_t i = 0; i < length; ++i) slice[i] = text_[(start + i) % text_.size()];
  return slice;
}

std::vector<uint8_t> Corpus::Sample(size_t rows, size_t length) {
  std::vector<uint8_t> batch;
  for (size_t row = 0; row < rows; ++row) {
    const std::vector<uint8_t> slice = Slice(random_(), length);
    batch.insert(batch.end(), slice.begin(), slice.end());
  }
  return batch;
}

}  // namespace language_model
