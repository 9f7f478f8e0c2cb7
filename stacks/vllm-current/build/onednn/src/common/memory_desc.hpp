// vLLM writes dims[0] and strides[0] of oneDNN's private descriptor. This is its layout up to there.
#pragma once
#include "oneapi/dnnl/dnnl.h"

struct dnnl_memory_desc {
  int ndims;
  dnnl_dims_t dims;
  int data_type;
  dnnl_dims_t padded_dims;
  dnnl_dims_t padded_offsets;
  dnnl_dim_t offset0;
  int format_kind;
  struct {
    struct {
      dnnl_dims_t strides;
    } blocking;
  } format_desc;
};
