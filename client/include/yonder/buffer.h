#ifndef YONDER_BUFFER_H_
#define YONDER_BUFFER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "yonder/future.h"
#include "yonder/tensor.h"

namespace yonder {

namespace internal {
struct Access;
class BufferState;
}  // namespace internal

struct BufferDescription {
  Shape shape;
  int device = 0;
  // With any padding.
  Shape on_device_shape;
  uint64_t on_device_bytes = 0;
};

// A write-once value in a device's memory, usable from the moment that its command is queued.
//
// Whatever reads it, on any stream, waits for that command, and fails with its error if it failed.
// Copies share one handle, which the last of them frees; queued work keeps the value alive. Once
// the buffer is donated, every use of every copy is FAILED_PRECONDITION. Thread-safe.
class Buffer {
 public:
  // Names nothing: every use fails.
  Buffer() = default;

  // Ends with the command that defines the buffer.
  Future<> Ready() const;

  // Ready at once if the command fixes the shape.
  Future<Shape> shape() const;
  Future<BufferDescription> Describe() const;

  // These wait for the buffer and for nothing else.
  Future<Tensor> Download() const;
  // A range of its bytes, as u8[length].
  Future<Tensor> Download(uint64_t offset, uint64_t length) const;
  // Fills `destination` with the bytes from `offset` on. It must stay valid until the future ends.
  Future<> DownloadInto(std::span<std::byte> destination, uint64_t offset = 0) const;

 private:
  friend struct internal::Access;
  std::shared_ptr<internal::BufferState> state_;
};

}  // namespace yonder

#endif  // YONDER_BUFFER_H_
