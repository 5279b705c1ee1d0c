// The weights: into a stage by TMA. lane_weights.cuh takes them from there to wgmma's A operand.
#pragma once

#include "engines/hopper/matmul/mixed_input/shared.cuh"
#include "engines/hopper/ptx/streaming.cuh"

namespace verglas::hopper::mixed_input {

/// Issues the copies of one work tile.
class WeightLoader {
 public:
  __device__ WeightLoader(const Params& a, int expert, int column_tile)
      : expert_(a.w, expert), row_(first_row(a, column_tile * a.partition.tile_width)) {}

  /// One lane calls this.
  __device__ __forceinline__ void load(const Params& a, int k_tile, std::byte* stage, Barrier& full) const {
    full.arrive_expecting(kWeightBytes);
    unrolled<2>([&](int half) {
      tma_load(stage + half * (kWeightBytes / 2), a.w_map,
               {k_tile * kTileBytes, row_ + half * a.pairs.second_half, expert_.low, expert_.high}, full);
    });
  }

  /// The consumers read the scales themselves, and should find them in the L2 cache. One lane calls this.
  __device__ __forceinline__ void prefetch_scales(const Params& a, int expert) const {
    const Matrix& w = a.w;
    if (w.swizzled || w.scale_strides[1] > kLongestPrefetchedRow) return;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int first = row_ + half * a.pairs.second_half, shift = w.scale_row_shift;
      const int last = min(first + kTileRows / 2, static_cast<int>(w.rows)) - 1;
      prefetch_rows(w.first_scale(expert), w.scale_strides[1], first >> shift, last >> shift);
      if (w.zeros != nullptr) prefetch_rows(w.zeros + expert * w.zero_strides[0], w.zero_strides[1], first, last);
    }
  }

 private:
  static constexpr int kLongestPrefetchedRow = 1024;

  // The last row is left out, since its stride may pass the end of the tensor.
  __device__ static void prefetch_rows(const void* rows, int stride, int first, int last) {
    const uintptr_t begin = (reinterpret_cast<uintptr_t>(rows) + first * stride + 15) & ~uintptr_t{15};
    const int bytes = ((last - first) * stride - 15) & ~15;
    if (bytes > 0) bulk_prefetch_to_l2(reinterpret_cast<const void*>(begin), bytes);  // NOLINT(*-no-int-to-ptr)
  }

  gemm::ExpertAddress expert_;
  int row_;
};

}  // namespace verglas::hopper::mixed_input
