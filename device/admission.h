#ifndef YONDER_DEVICE_ADMISSION_H_
#define YONDER_DEVICE_ADMISSION_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "device/context.h"

namespace yonder::device {

// Turns a session's commands, in sequence order, into operations. This is where handles are bound,
// made and freed, so a command sees exactly what earlier ones made. Guarded by the session's lock.
class Admission {
 public:
  explicit Admission(Context& context);

  // Whatever the command holds, it ends exactly once, now or later.
  void Admit(uint64_t sequence, const v1::Command& command);

  // The default stream, and those that have a handle or unfinished work.
  std::vector<std::shared_ptr<Stream>> streams() const;

 private:
  // For the commands that end on arrival.
  absl::Status Apply(const v1::Command& command, std::unique_ptr<v1::Completion>& completion);
  absl::Status CreateStream(const v1::CreateStream& create);

  absl::StatusOr<std::shared_ptr<Stream>> StreamOf(const v1::Command& command) const;
  absl::StatusOr<OperationPtr> Make(uint64_t sequence, const v1::Command& command,
                                    const std::shared_ptr<Stream>& stream);
  // Frees what the command donates and makes what it defines, whether or not it will run.
  absl::Status Define(uint64_t sequence, const v1::Command& command,
                      absl::InlinedVector<DefinitionPtr, 2>& outputs);

  Context& context_;
  const std::shared_ptr<Stream> default_stream_ = std::make_shared<Stream>();
  std::vector<std::weak_ptr<Stream>> streams_;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_ADMISSION_H_
