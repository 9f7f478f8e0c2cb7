# Parsing torch's headers is most of the build, so do it once. The target exists only later.
if(PROJECT_NAME STREQUAL vllm_extensions)
  cmake_language(DEFER CALL target_precompile_headers _C_AVX2 PRIVATE <torch/all.h>)
endif()
