// The mainloop of the `cuda` engine's GEMM, with a three-stage pipeline in shared memory.
#pragma once

#include "device/cp_async.cuh"
#include "engines/cuda/matmul/converted.cuh"
#include "engines/cuda/matmul/copies.cuh"
#include "engines/cuda/matmul/multiply.cuh"

namespace verglas::cuda_engine::gemm {

/// How the operands are multiplied.
struct Method {
  DType dtype;
  bool full_precision;
  Source a, b;
};

struct Pipeline {
  alignas(128) std::byte slabs[kStages][4][kSlabBytes];

  __device__ std::byte* a(int stage) { return slabs[stage][0]; }
  __device__ std::byte* b(int stage) { return slabs[stage][2]; }
  /// This warp's lines. Each has `rows` of a.
  __device__ uint32_t own_a(int stage, int rows = kSide) {
    return gpu::shared_address(a(stage)) + threadIdx.x / 64 * rows * 128;
  }
  __device__ uint32_t own_b(int stage) { return gpu::shared_address(b(stage)) + threadIdx.x / 32 % 2 * kSlabBytes; }
};

__device__ inline int next_stage(int stage) { return stage + 1 == kStages ? 0 : stage + 1; }

/// The mainloop for 16-bit operands that are copied without conversion. The fragments of each slice, 16 along k, are
/// loaded during the MMAs of the slice before, also across the barrier between k-tiles. A warp has `Rows` rows.
template <class T, bool TransposedA, bool TransposedB, int Rows = kSide>
__device__ __forceinline__ void mainloop_of_copies(Accumulators& acc, Pipeline& pipeline, const Panel& a_panel,
                                                   const Panel& b_panel, const Tile& tile) {
  KTileCopies<TransposedA, TransposedB> copies(a_panel, b_panel, tile);
  repeat<kStages - 1, !TransposedB>([&](int stage) VERGLAS_INLINED {
    copies.copy_a(gpu::shared_address(pipeline.a(stage)), stage);
    copies.copy_b(gpu::shared_address(pipeline.b(stage)), stage);
    gpu::cp_async_commit();
    copies.left -= 64;
    return true;
  });
  gpu::cp_async_wait<kStages - 2>();
  __syncthreads();
  Slice<T, TransposedA, TransposedB, Rows> slices[2];
  slices[0].load(pipeline.own_a(0, Rows), pipeline.own_b(0), 0);
  // Without transposed copies there are enough registers to unroll the loop over all stages, which makes their
  // addresses constants.
  constexpr int kUnrolled = TransposedB ? 1 : kStages;
  const auto has_k_tiles = [&] { return copies.left > -(kStages - 1) * 64; };
#pragma unroll 1
  for (int stage = 0, free = kStages - 1; has_k_tiles();) {
    if (kUnrolled > 1) stage = 0, free = kStages - 1;
    repeat<kUnrolled, true>([&](int /*k_tile*/) VERGLAS_INLINED {
      unrolled<4>([&](int i) {
        if (i == 3) {
          gpu::cp_async_commit();
          gpu::cp_async_wait<kStages - 2>();
          __syncthreads();
          free = stage;
          stage = next_stage(stage);
        }
        const int base = kUnrolled > 1 ? 0 : stage, beyond = (stage - base) * sizeof pipeline.slabs[0];
        slices[(i + 1) % 2].load(pipeline.own_a(base, Rows), pipeline.own_b(base), (i + 1) % 4, beyond);
        if (i == 0) copies.copy_a(gpu::shared_address(pipeline.a(free)), free);
        if (i == 1) copies.copy_b(gpu::shared_address(pipeline.b(free)), free);
        slices[i % 2].add_to(acc);
      });
      copies.left -= 64;
      return has_k_tiles();
    });
  }
  gpu::cp_async_wait<0>();
}

__device__ __forceinline__ void multiply(Accumulators& acc, const Method& method, uint32_t a, uint32_t b) {
  if (method.dtype == DType::float32) {
    return method.full_precision ? multiply_floats<true>(acc, a, b) : multiply_floats<false>(acc, a, b);
  }
  with_half_type(method.dtype, [&]<class T>(T) {
    method.b.loading == Loading::transposed ? multiply_16_bit<T, true>(acc, a, b)
                                            : multiply_16_bit<T, false>(acc, a, b);
  });
}

__device__ __forceinline__ void mainloop_of_any(Accumulators& acc, Pipeline& pipeline, const Panel& a, const Panel& b,
                                                const Method& method, const Tile& tile) {
  const int depth = method.dtype == DType::float32 ? 32 : 64;
  const int64_t lead = (kStages - 1) * depth;
  RowCopies<true> a_rows(a, tile.k_begin);
  RowCopies<false> b_rows(b, tile.k_begin);
  const TransposedCopies<false> b_columns(b, tile.k_begin);
  DepthLines lines(method.a, method.b, tile);
  const auto load = [&](std::byte* to, const Panel& panel, auto& rows, int64_t k) VERGLAS_INLINED {
    if (panel.source.loading == Loading::rows) {
      rows.copy(gpu::shared_address(to), min(tile.k_end - k, int64_t{depth}) * (128 / depth));
    } else {
      convert(to, panel, method.dtype, k, tile.k_end);
    }
  };
  int stage = 0;
#pragma unroll 1
  for (int64_t k = tile.k_begin; k < tile.k_end + lead; k += depth) {
    gpu::cp_async_wait<kStages - 2>();
    __syncthreads();
    if (k < tile.k_end) {
      load(pipeline.a(stage), a, a_rows, k);
      if (method.b.loading == Loading::transposed) {
        b_columns.copy(gpu::shared_address(pipeline.b(stage)), lines.advance());
      } else {
        load(pipeline.b(stage), b, b_rows, k);
      }
    }
    gpu::cp_async_commit();
    // The stage that is filled next holds the oldest k-tile.
    stage = next_stage(stage);
    if (k >= tile.k_begin + lead && threadIdx.x / 64 * kSide < tile.rows)
      multiply(acc, method, pipeline.own_a(stage), pipeline.own_b(stage));
  }
}

}  // namespace verglas::cuda_engine::gemm
