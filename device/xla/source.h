// What can be said about a program's source without XLA: its format, faults that would crash XLA's
// parsers, and what those parsers' complaints mean.
#ifndef YONDER_DEVICE_XLA_SOURCE_H_
#define YONDER_DEVICE_XLA_SOURCE_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "yonder/v1/program.pb.h"

namespace yonder::device {

struct Source {
  enum class Format { kMlirText, kMlirBytecode, kHloText, kHloProto };

  Format format;
  // Without a byte-order mark.
  std::string_view bytes;
};

// Tells the format by content, unless it is `declared`. Refuses an empty source, and text that
// nests deeper than `max_nesting`, is recursive or has a size that overflows.
absl::StatusOr<Source> InspectSource(std::string_view bytes, v1::ProgramFormat declared,
                                     int max_nesting);

// A short error for a source that XLA could not read, from XLA's own and from what it logged.
absl::Status ExplainParseFailure(const Source& source, const absl::Status& status,
                                 std::string_view log);

// XLA's refusal of a program as the client's error, which XLA often reports as its own.
absl::Status InvalidProgram(const absl::Status& status);

// The error for a program that needs the Shardy partitioner.
absl::Status ShardyError();

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_SOURCE_H_
