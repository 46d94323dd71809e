// Lets ThreadSanitizer see the locks of the prebuilt, uninstrumented abseil.
//
// gRPC hands data from thread to thread under absl::Mutex. These definitions take the place of the
// shared library's, call them, and tell the sanitizer what each one orders.
#include "absl/synchronization/mutex.h"

#ifdef ABSL_HAVE_THREAD_SANITIZER
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <string>

#define YONDER_QUOTE(name) #name
#define YONDER_EXPAND_AND_QUOTE(name) YONDER_QUOTE(name)

namespace {

using Method = void (*)(absl::Mutex*);

// The shared library's own definition of a method of absl::Mutex that takes no arguments.
Method Prebuilt(const std::string& method) {
  const std::string version = YONDER_EXPAND_AND_QUOTE(ABSL_OPTION_INLINE_NAMESPACE_NAME);
  const std::string symbol = "_ZN4absl" + std::to_string(version.size()) + version + "5Mutex" +
                             std::to_string(method.size()) + method + "Ev";
  return reinterpret_cast<Method>(dlsym(RTLD_NEXT, symbol.c_str()));
}

}  // namespace

// The header declares this only under the sanitizer, so the shared library lacks it.
void absl::Mutex::Dtor() {}

void absl::Mutex::lock() {
  static const Method prebuilt = Prebuilt("lock");
  prebuilt(this);
  __tsan_acquire(this);
}

void absl::Mutex::unlock() {
  static const Method prebuilt = Prebuilt("unlock");
  __tsan_release(this);
  prebuilt(this);
}
#endif
