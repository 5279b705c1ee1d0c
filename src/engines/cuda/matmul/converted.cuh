// Operands that reach shared memory through registers: any strides, dtype and format.
#pragma once

#include "device/matmul/block_scale.cuh"
#include "engines/cuda/matmul/panel.cuh"

namespace verglas::cuda_engine::gemm {

__device__ __forceinline__ Run<16> gather_along_k(const Source& source, const Span& at) {
  Run<16> x;
#pragma unroll 1
  for (int64_t k = at.column; k < at.column + 16; ++k) {
    unrolled<15>([&](int j) { x[j] = x[j + 1]; });
    const int token = k < at.end ? source.tokens.at(k) : kNone;
    x[15] = token == kNone ? 0 : element_of(source.m, source.m.address(0, at.row, token)).load(0);
  }
  return x;
}

/// One k-tile. Each thread converts one row. The tensor's constant is left to the epilogue.
__device__ __forceinline__ void convert(std::byte* shared, const Panel& panel, DType dtype, int64_t k, int64_t k_end) {
  const Source& source = panel.source;
  const bool second = threadIdx.x >= 64;
  const int line = threadIdx.x % 64, vecs = dtype == DType::float32 ? 4 : 2;
  Span at{panel.expert, (second ? panel.starts[1] : panel.starts[0]) + line, k, k_end};
  if (line >= (second ? panel.counts[1] : panel.counts[0])) {
    at.row = kNone;
  } else if (source.tokens && !source.gathers_k) {
    at.row = source.tokens.at(at.row);
  }
#pragma unroll 1
  for (int vec = 0; vec < 8; vec += vecs, at.column += 16) {
    Run<16> x;
    if (at.row != kNone && at.column < at.end) {
      x = source.m.is_scaled() ? load_scaled_run<16, false>(source.m, at, 1)
          : source.gathers_k   ? gather_along_k(source, at)
                               : load_run<16, false>(source.m, at);
    }
    pack_run(dtype, x, [&](int i, uint4 bits) {
      *reinterpret_cast<uint4*>(shared + vector_offset(threadIdx.x, vec + i)) = bits;
    });
  }
}

}  // namespace verglas::cuda_engine::gemm
