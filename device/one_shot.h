#ifndef YONDER_DEVICE_ONE_SHOT_H_
#define YONDER_DEVICE_ONE_SHOT_H_

#include <memory>
#include <string>

#include "device/runtime.h"

namespace yonder::device {

// The Run RPC: a session that lasts for one launch.
class OneShot {
 public:
  using Callback = absl::AnyInvocable<void(absl::StatusOr<v1::RunResponse>) &&>;

  // `request` must stay valid until `done` is called, which happens on one of the pool's threads.
  static absl::StatusOr<OneShot> Start(Runtime& runtime, const std::string& identity,
                                       const v1::RunRequest& request, Callback done);

  // Makes it end soon, if it has not.
  void Cancel() const;

 private:
  OneShot(Runtime& runtime, std::string identity, std::string session)
      : runtime_(&runtime), identity_(std::move(identity)), session_(std::move(session)) {}

  Runtime* runtime_;
  std::string identity_;
  std::string session_;
};

}  // namespace yonder::device

#endif  // YONDER_DEVICE_ONE_SHOT_H_
