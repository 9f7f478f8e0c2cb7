# vLLM would clone oneDNN and build it. This gives it conda-forge's build of the same release.
set(oneDNN_SOURCE_DIR "${CMAKE_CURRENT_SOURCE_DIR}" CACHE INTERNAL "")
set(oneDNN_BINARY_DIR "${CMAKE_CURRENT_BINARY_DIR}" CACHE INTERNAL "")
file(CREATE_LINK "$ENV{TOOLS}/include" "${oneDNN_BINARY_DIR}/include" SYMBOLIC)

add_library(dnnl SHARED IMPORTED GLOBAL)
set_property(TARGET dnnl PROPERTY IMPORTED_LOCATION "$ENV{TOOLS}/lib/libdnnl.so")
