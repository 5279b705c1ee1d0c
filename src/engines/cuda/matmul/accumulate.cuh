// The loop over k of the `cuda` engine's matmul, through a ring of three steps in shared memory.
#pragma once

#include "device/async_copy.cuh"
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

struct Ring {
  alignas(128) std::byte slabs[kRingSteps][4][kSlabBytes];

  __device__ std::byte* a(int slot) { return slabs[slot][0]; }
  __device__ std::byte* b(int slot) { return slabs[slot][2]; }
  /// This warp's lines. Each has `rows` of a.
  __device__ uint32_t own_a(int slot, int rows = kSide) {
    return gpu::shared_address(a(slot)) + threadIdx.x / 64 * rows * 128;
  }
  __device__ uint32_t own_b(int slot) { return gpu::shared_address(b(slot)) + threadIdx.x / 32 % 2 * kSlabBytes; }
};

__device__ inline int next_slot(int slot) { return slot + 1 == kRingSteps ? 0 : slot + 1; }

/// For 16-bit operands that are copied as they are. Each slice is read under the products of the one before, also
/// across the barrier between steps. A warp has `Rows` rows.
template <class T, bool TransposedA, bool TransposedB, int Rows = kSide>
__device__ __forceinline__ void accumulate_copies(Sums& sums, Ring& ring, const Panel& a_panel, const Panel& b_panel,
                                                  const Tile& tile) {
  StepCopies<TransposedA, TransposedB> copies(a_panel, b_panel, tile);
  repeat<kRingSteps - 1, !TransposedB>([&](int slot) VERGLAS_INLINED {
    copies.copy_a(gpu::shared_address(ring.a(slot)), slot);
    copies.copy_b(gpu::shared_address(ring.b(slot)), slot);
    gpu::commit_copies();
    copies.left -= 64;
    return true;
  });
  gpu::wait_for_copies<kRingSteps - 2>();
  __syncthreads();
  Slice<T, TransposedA, TransposedB, Rows> slices[2];
  slices[0].load(ring.own_a(0, Rows), ring.own_b(0), 0);
  // Without transposed copies there are registers to unroll a lap of the ring, whose slots are then constants.
  constexpr int kUnrolled = TransposedB ? 1 : kRingSteps;
  const auto has_steps = [&] { return copies.left > -(kRingSteps - 1) * 64; };
#pragma unroll 1
  for (int slot = 0, free = kRingSteps - 1; has_steps();) {
    if (kUnrolled > 1) slot = 0, free = kRingSteps - 1;
    repeat<kUnrolled, true>([&](int /*step*/) VERGLAS_INLINED {
      unrolled<4>([&](int i) {
        if (i == 3) {
          gpu::commit_copies();
          gpu::wait_for_copies<kRingSteps - 2>();
          __syncthreads();
          free = slot;
          slot = next_slot(slot);
        }
        const int base = kUnrolled > 1 ? 0 : slot, beyond = (slot - base) * sizeof ring.slabs[0];
        slices[(i + 1) % 2].load(ring.own_a(base, Rows), ring.own_b(base), (i + 1) % 4, beyond);
        if (i == 0) copies.copy_a(gpu::shared_address(ring.a(free)), free);
        if (i == 1) copies.copy_b(gpu::shared_address(ring.b(free)), free);
        slices[i % 2].add_to(sums);
      });
      copies.left -= 64;
      return has_steps();
    });
  }
  gpu::wait_for_copies<0>();
}

__device__ __forceinline__ void multiply(Sums& sums, const Method& method, uint32_t a, uint32_t b) {
  if (method.dtype == DType::float32) {
    return method.full_precision ? multiply_floats<true>(sums, a, b) : multiply_floats<false>(sums, a, b);
  }
  with_half_type(method.dtype, [&]<class T>(T) {
    method.b.loading == Loading::transposed ? multiply_halves<T, true>(sums, a, b)
                                            : multiply_halves<T, false>(sums, a, b);
  });
}

__device__ __forceinline__ void accumulate_any(Sums& sums, Ring& ring, const Panel& a, const Panel& b,
                                               const Method& method, const Tile& tile) {
  const int depth = method.dtype == DType::float32 ? 32 : 64;
  const int64_t lead = (kRingSteps - 1) * depth;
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
  int slot = 0;
#pragma unroll 1
  for (int64_t k = tile.k_begin; k < tile.k_end + lead; k += depth) {
    gpu::wait_for_copies<kRingSteps - 2>();
    __syncthreads();
    if (k < tile.k_end) {
      load(ring.a(slot), a, a_rows, k);
      if (method.b.loading == Loading::transposed) {
        b_columns.copy(gpu::shared_address(ring.b(slot)), lines.advance());
      } else {
        load(ring.b(slot), b, b_rows, k);
      }
    }
    gpu::commit_copies();
    // The slot that is filled next holds the oldest step.
    slot = next_slot(slot);
    if (k >= tile.k_begin + lead && threadIdx.x / 64 * kSide < tile.rows)
      multiply(sums, method, ring.own_a(slot), ring.own_b(slot));
  }
}

}  // namespace verglas::cuda_engine::gemm
