#ifndef YONDER_VERSION_H_
#define YONDER_VERSION_H_

#include <cstdint>

namespace yonder {

inline constexpr char kVersion[] = "0.1.0";

// The versions of the wire protocol that this release speaks. Adding a field needs no new version.
inline constexpr uint32_t kOldestProtocol = 1;
inline constexpr uint32_t kNewestProtocol = 1;

}  // namespace yonder

#endif  // YONDER_VERSION_H_
