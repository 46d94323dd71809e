// Hashes and random ids, as lower-case hexadecimal text.
#ifndef YONDER_DEVICE_DIGEST_H_
#define YONDER_DEVICE_DIGEST_H_

#include <initializer_list>
#include <string>
#include <string_view>

namespace yonder::device {

// SHA-256. Different lists of parts have different digests, even if they join to the same text.
std::string Digest(std::initializer_list<std::string_view> parts);

// 128 unguessable bits.
std::string RandomId();

}  // namespace yonder::device

#endif  // YONDER_DEVICE_DIGEST_H_
