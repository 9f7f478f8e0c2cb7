# Stands in for torch's own TorchConfig.cmake. The torch wheel is a CUDA build, and its
# configuration demands a CUDA toolkit even when only the CPU libraries are linked.
execute_process(
  COMMAND "${VLLM_PYTHON_EXECUTABLE}" -c
          "import torch; print(torch.__path__[0], int(torch.compiled_with_cxx11_abi()), sep=';', end='')"
  OUTPUT_VARIABLE _torch_facts
  COMMAND_ERROR_IS_FATAL ANY)
list(GET _torch_facts 0 _torch_dir)
list(GET _torch_facts 1 _torch_abi)

if(NOT TARGET torch)
  add_library(torch INTERFACE IMPORTED)
  set_target_properties(torch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_torch_dir}/include;${_torch_dir}/include/torch/csrc/api/include"
    INTERFACE_COMPILE_DEFINITIONS "_GLIBCXX_USE_CXX11_ABI=${_torch_abi}"
    INTERFACE_LINK_LIBRARIES "${_torch_dir}/lib/libtorch_cpu.so;${_torch_dir}/lib/libc10.so")
endif()
set(TORCH_LIBRARIES torch)
