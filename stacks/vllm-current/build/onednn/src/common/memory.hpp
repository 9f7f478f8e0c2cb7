// vLLM calls two private methods of oneDNN's memory. Here they go through the public C API.
#pragma once
#include "common/memory_desc.hpp"

namespace dnnl::impl {
struct memory_storage_t {
  void set_data_handle(void* data) {
    dnnl_memory_set_data_handle(reinterpret_cast<dnnl_memory_t>(this), data);
  }
};
}  // namespace dnnl::impl

struct dnnl_memory {
  auto* memory_storage() { return reinterpret_cast<dnnl::impl::memory_storage_t*>(this); }

  const dnnl_memory_desc* md() {
    const_dnnl_memory_desc_t descriptor;
    dnnl_memory_get_memory_desc(this, &descriptor);
    return descriptor;
  }
};
