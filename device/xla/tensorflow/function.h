// Lowers TensorFlow functions with tf2xla.
#ifndef YONDER_DEVICE_XLA_TENSORFLOW_FUNCTION_H_
#define YONDER_DEVICE_XLA_TENSORFLOW_FUNCTION_H_

#include <string>
#include <string_view>

#include "device/xla/tensorflow/lowering.h"

namespace yonder::device {

// As Lower, for the function `name` in a serialized `tensorflow.FunctionDefLibrary`. Among those
// that no other calls, `f` also finds `__inference_f_123`, as `tf.function` names it, and an empty
// name finds the only one.
absl::StatusOr<Lowered> LowerFunction(const CompileJob& job, std::string_view library,
                                      std::string name);

}  // namespace yonder::device

#endif  // YONDER_DEVICE_XLA_TENSORFLOW_FUNCTION_H_
