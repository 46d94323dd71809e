# Defines the target yonder::client.
include(CMakeFindDependencyMacro)
find_dependency(absl CONFIG)
find_dependency(Protobuf CONFIG)

if(NOT TARGET yonder::client)
  get_filename_component(_yonder_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(yonder::client SHARED IMPORTED)
  set_target_properties(yonder::client PROPERTIES
    IMPORTED_LOCATION "${_yonder_prefix}/lib/libyonder.so.@VERSION@"
    IMPORTED_SONAME "libyonder.so.@SERIES@"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_INCLUDE_DIRECTORIES "${_yonder_prefix}/include"
    INTERFACE_LINK_LIBRARIES
      "absl::any_invocable;absl::inlined_vector;absl::statusor;absl::time;protobuf::libprotobuf")
  unset(_yonder_prefix)
endif()
