// Early returns for absl::Status and absl::StatusOr.
#ifndef YONDER_STATUS_MACROS_H_
#define YONDER_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define YONDER_RETURN_IF_ERROR(...)                                          \
  do {                                                                       \
    if (::absl::Status yonder_status = (__VA_ARGS__); !yonder_status.ok()) { \
      return yonder_status;                                                  \
    }                                                                        \
  } while (false)

// `lhs` may be a declaration: YONDER_ASSIGN_OR_RETURN(auto client, Client::Connect());
#define YONDER_ASSIGN_OR_RETURN(lhs, ...) \
  YONDER_INTERNAL_ASSIGN(YONDER_INTERNAL_JOIN(yonder_result_, __LINE__), lhs, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define YONDER_INTERNAL_ASSIGN(result, lhs, ...)       \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  lhs = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define YONDER_INTERNAL_JOIN(a, b) YONDER_INTERNAL_PASTE(a, b)
#define YONDER_INTERNAL_PASTE(a, b) a##b

#endif  // YONDER_STATUS_MACROS_H_
