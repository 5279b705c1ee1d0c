// CUTLASS's grouped GEMMs behind plain functions. Their headers are slow to compile, so only cutlass/ includes them.
#pragma once

#include "verglas/engine.h"

namespace verglas::blackwell {

/// A grouped GEMM as CUTLASS takes it: arrays on the device, with an entry for each expert. cutlass/types.cuh has the
/// types of those that are untyped here.
struct Groups {
  struct Operand {
    const std::byte** data;
    void* strides;
    const std::byte** scales;
    void* scale_layouts;
  };

  int count;
  void* shapes;
  Operand x, w;
  std::byte** y;
  void* y_strides;
  float* alphas;
  const float** alpha_addresses;
};

/// y[e] = alpha[e] x[e] w[e]', in bfloat16, by one persistent block on each of `processors`.
struct GroupedKernel {
  int shared_bytes;
  int64_t (*workspace_bytes)(int processors);
  void (*launch)(const Groups& groups, int processors, std::byte* workspace, const Call& call);
};

GroupedKernel nvfp4_kernel();
GroupedKernel mxfp4_kernel();
GroupedKernel mxfp8_kernel();

}  // namespace verglas::blackwell
