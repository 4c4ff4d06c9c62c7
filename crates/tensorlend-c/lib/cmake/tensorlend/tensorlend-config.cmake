# Defines tensorlend::tensorlend for find_package(tensorlend), wherever the SDK has been moved.
if(NOT TARGET tensorlend::tensorlend)
  get_filename_component(_tensorlend_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(tensorlend::tensorlend SHARED IMPORTED)
  set_target_properties(tensorlend::tensorlend PROPERTIES
    IMPORTED_LOCATION "${_tensorlend_prefix}/lib/libtensorlend.so.1"
    IMPORTED_SONAME libtensorlend.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_tensorlend_prefix}/include")
  unset(_tensorlend_prefix)
endif()
