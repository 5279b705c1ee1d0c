// Passes accumulators whose rows are tokens through the epilogue.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The accumulators are two slabs of 64 tokens. Two warps, one from each consumer warpgroup, hold the two halves of the
/// same rows. That pair stages eight rows at a time in shared memory, or four in float32, and runs the epilogue on
/// them.
template <int Tokens>
struct RowMajorOutput {
  alignas(128) std::byte staging[4][8 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Mainloop>
  __device__ __forceinline__ void finish(Mainloop& /*mainloop*/, float (&acc)[2][64], const Arguments& args,
                                         const WorkTile& tile, int /*warp*/, RowProbs probs) {
    const uint32_t thread = gpu::opaque_thread_index();
    if (thread < Tokens) factors.prob[thread] = probs.first;
    if (args.linear.changes(tile)) args.linear.find_factors(factors, tile, thread);
    sync_consumers();
    if (args.linear.changes(tile)) scale(acc, args, tile, thread);
    if (Mainloop::Usual::include(args.epilogue.config)) {
      // [eight rows][eight columns]
      uint32_t pairs[4][16];
      unrolled<64>([&](int n) {
        const float2 two = pair_of(acc, n / 16, n % 16);
        pairs[n / 16][n % 16] = gpu::pack<gpu::bf16>(two.x, two.y);
      });
      Mainloop::Usual::follow(
          args.epilogue,
          [&]<class Known>(const Epilogue& e, Known) VERGLAS_INLINED { finish_rounded<Known>(e, pairs, tile, thread); },
          thread >> 16);
    } else {
      finish_unrounded(args.epilogue, acc, tile, thread);
    }
    sync_consumers();
  }

 private:
  __device__ static int first_row(uint32_t thread, int eight) {
    return eight / 2 * 64 + thread / 32 % 4 * 16 + eight % 2 * 8;
  }

  __device__ static float2 pair_of(const float (&acc)[2][64], int eight, int columns) {
    const float* first = acc[eight / 2] + columns * 4 + eight % 2 * 2;
    return {first[0], first[1]};
  }
  __device__ static uint32_t place_in_pair(uint32_t thread) { return thread / 128 * 32 + thread % 32; }
  __device__ static void sync_pair(uint32_t thread) { named_barrier_sync(2 + thread / 32 % 4, 64); }

  // Each lane reads four of the warp's 128 biases.
  __device__ __forceinline__ void scale(float (&acc)[2][64], const Arguments& args, const WorkTile& tile,
                                        uint32_t thread) const {
    const int64_t first = half_start<kColumns>(args.epilogue, tile.column_tile, thread / 128) + thread % 32;
    float biases[4], scales[4], bias_scales[4];
    unrolled<4>([&](int i) {
      biases[i] = args.linear.bias(tile.expert, first + 32 * i);
      scales[i] = factors.scale[first_row(thread, i) + thread % 32 / 4];
      bias_scales[i] = factors.bias[first_row(thread, i) + thread % 32 / 4];
    });
    unrolled<32>([&](int n) {
      const float bias = __shfl_sync(gpu::kAllLanes, biases[n / 8], n / 2 % 4 * 8 + thread % 4 * 2 + n % 2);
      unrolled<4>([&](int eight) {
        float& sum = acc[eight / 2][n / 2 * 4 + eight % 2 * 2 + n % 2];
        sum = fmaf(scales[eight], sum, bias_scales[eight] * bias);
      });
    });
  }

  // `pair(i)` gives this lane's two of the i-th eight columns, rounded.
  template <class Pair>
  __device__ __forceinline__ static void stage_pairs(const StagedRows<kColumns>& staged, uint32_t thread, Pair pair) {
    unrolled<4>([&](int j) {
      stmatrix(
          shared_address(staged.memory) + staged.offset(thread % 8, thread / 128 * 128 + 32 * j + thread % 32 / 8 * 8),
          {pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3)});
    });
  }

  template <class Known>
  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const uint32_t (&pairs)[4][16],
                                                 const WorkTile& tile, uint32_t thread) {
    const StagedRows<kColumns> staged{staging[thread / 32 % 4], e.dtype};
    TileEpilogue<kColumns, 64, 8, true, Known> tile_epilogue(e, tile, place_in_pair(thread), first_row(thread, 0));
    const auto stage = [&](int eight) VERGLAS_INLINED {
      with_constant<0, 3, 1>(eight,
                             [&](auto known) { stage_pairs(staged, thread, [&](int i) { return pairs[known][i]; }); });
    };
    stage(0);
    repeat<4, Known::kConfig.is_short()>([&](int eight) VERGLAS_INLINED {
      if (first_row(thread, eight) >= tile.rows) return false;
      sync_pair(thread);
      const auto taken = tile_epilogue.take(staged);
      sync_pair(thread);
      if (eight < 3) stage(eight + 1);
      tile_epilogue.finish(taken, first_row(thread, eight), first_row(thread, eight + 1), factors.prob);
      return true;
    });
  }

  __device__ __forceinline__ void finish_unrounded(const Epilogue& e, const float (&acc)[2][64], const WorkTile& tile,
                                                   uint32_t thread) {
    const StagedRows<kColumns> staged{staging[thread / 32 % 4], e.dtype};
    TileEpilogue<kColumns, 64, 8, true, RuntimeConfig> tile_epilogue(e, tile, place_in_pair(thread));
    const int count = e.dtype == DType::float32 ? 4 : 8;
#pragma unroll 1
    for (int row = 0; row < 32 && first_row(thread, row / 8) < tile.rows; row += count) {
      float2 pairs[16];
      with_constant<0, 3, 1>(row / 8,
                             [&](auto eight) { unrolled<16>([&](int i) { pairs[i] = pair_of(acc, eight, i); }); });
      if (count == 8) {
        with_half_type(e.dtype, [&]<class T>(T) {
          stage_pairs(staged, thread, [&](int i) { return gpu::pack<T>(pairs[i].x, pairs[i].y); });
        });
      } else if (thread % 32 / 16 == row % 8 / 4) {
        unrolled<16>([&](int i) {
          const int offset = staged.offset(thread % 16 / 4, thread / 128 * 128 + 8 * i + thread % 4 * 2);
          *reinterpret_cast<float2*>(staged.memory + offset) = pairs[i];
        });
      }
      sync_pair(thread);
      tile_epilogue.finish(staged, first_row(thread, row / 8) + row % 8, factors.prob, count);
      sync_pair(thread);
    }
  }
};

}  // namespace verglas::hopper::gemm
