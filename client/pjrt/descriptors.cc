// Lets the plugin load into a process that has Yonder's messages already, as yonderd does.
//
// Generated code registers each .proto file with the one shared libprotobuf at load time, and a
// second registration of a name aborts. The linker sends the plugin's registrations here instead.

#include "google/protobuf/descriptor.h"
#include "google/protobuf/generated_message_reflection.h"

namespace yonder::pjrt {

using google::protobuf::internal::DescriptorTable;

void RealAddDescriptors(const DescriptorTable* table) __asm__(
    "__real__ZN6google8protobuf8internal14AddDescriptorsEPKNS1_15DescriptorTableE");
void AddDescriptorsOnce(const DescriptorTable* table) __asm__(
    "__wrap__ZN6google8protobuf8internal14AddDescriptorsEPKNS1_15DescriptorTableE");

void AddDescriptorsOnce(const DescriptorTable* table) {
  if (table == nullptr || table->is_initialized) return;
  for (int i = 0; i < table->num_deps; ++i) AddDescriptorsOnce(table->deps[i]);
  if (google::protobuf::DescriptorPool::generated_pool()->FindFileByName(table->filename)) {
    table->is_initialized = true;
  } else {
    RealAddDescriptors(table);
  }
}

}  // namespace yonder::pjrt
