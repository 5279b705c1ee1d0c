// Passes accumulators whose columns are tokens through the epilogue.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The accumulators are transposed through shared memory, in units of 16 tokens, and each unit then goes through the
/// epilogue.
template <int Tokens>
struct TransposedOutput {
  /// Two buffers of 16 rows of 16-bit values, or one of float32.
  alignas(128) std::byte staging[2][16 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Mainloop>
  __device__ __forceinline__ void finish(Mainloop& /*mainloop*/, float (&acc)[2][Tokens / 2], const Arguments& args,
                                         const WorkTile& tile, int warp, float prob) {
    const uint32_t thread = gpu::opaque_thread_index();
    if (thread < Tokens) factors.prob[thread] = prob;
    if (args.linear.changes(tile)) scale(acc, args, tile, warp, thread);
    if (Mainloop::Usual::include(args.epilogue.config)) {
      uint32_t pairs[2][Tokens / 4];
      unrolled<Tokens / 2>(
          [&](int n) { pairs[n % 2][n / 2] = gpu::pack<gpu::bf16>(acc[n % 2][n / 2 * 2], acc[n % 2][n / 2 * 2 + 1]); });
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
  static constexpr int kUnits = Tokens / 16;

  // Accumulator 8 u + i of a slab is that of token 16 u + token_of(i), and of the lane's column 8 (i / 2 % 2).
  __device__ static int token_of(int i, uint32_t thread) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
  __device__ static int first_column(uint32_t thread) { return thread / 128 * 128 + thread / 32 % 4 * 16; }

  __device__ __forceinline__ void scale(float (&acc)[2][Tokens / 2], const Arguments& args, const WorkTile& tile,
                                        int warp, uint32_t thread) {
    const int64_t column =
        half_start<kColumns>(args.epilogue, tile.column_tile, warp / 4) + warp % 4 * 16 + thread % 32 / 4;
    float bias[4];
    unrolled<4>([&](int i) { bias[i] = args.linear.bias(tile.expert, column + i / 2 * 64 + i % 2 * 8); });
    if (args.linear.scales_columns()) {
      unrolled<4>([&](int i) {
        const float scale = args.linear.column_scale(tile.expert, column + i / 2 * 64 + i % 2 * 8);
        unrolled<Tokens / 4>([&](int n) { acc[i / 2][n / 2 * 4 + i % 2 * 2 + n % 2] *= scale; });
      });
    }
    args.linear.find_factors(factors, tile, thread);
    sync_consumers();
    unrolled<Tokens / 16>([&](int unit) {
      unrolled<16>([&](int n) {
        const int slab = n / 8, i = n % 8, token = 16 * unit + token_of(i, thread);
        float& sum = acc[slab][8 * unit + i];
        sum = fmaf(factors.scale[token], sum, factors.bias[token] * bias[2 * slab + i / 2 % 2]);
      });
      asm volatile("" ::: "memory");
    });
  }

  // `pair(slab, i)` gives accumulators 2 i and 2 i + 1 of the unit, rounded.
  template <class Pair>
  __device__ __forceinline__ static void stage_pairs(const StagedRows<kColumns>& staged, uint32_t thread, Pair pair) {
    const int offset = staged.offset(thread % 32 / 16 * 8 + thread % 8, first_column(thread) + thread / 8 % 2 * 8);
    unrolled<2>([&](int slab) {
      stmatrix<true>(shared_address(staged.memory) + offset + 128 * slab,
                     {pair(slab, 0), pair(slab, 1), pair(slab, 2), pair(slab, 3)});
    });
  }

  // A software pipeline: while one unit goes through the epilogue, the next is read from shared memory and the one
  // after it is written there.
  template <class Known>
  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const uint32_t (&pairs)[2][Tokens / 4],
                                                 const WorkTile& tile, uint32_t thread) {
    TileEpilogue<kColumns, kConsumers, 16, true, Known> tile_epilogue(e, tile, thread);
    const auto buffer = [&](int unit) { return StagedRows<kColumns>{staging[unit % 2], e.dtype}; };
    const auto stage = [&](int unit) VERGLAS_INLINED {
      with_constant<0, kUnits - 1, 1>(unit, [&](auto known) {
        stage_pairs(buffer(known), thread, [&](int slab, int i) { return pairs[slab][4 * known + i]; });
      });
    };
    stage(0);
    if constexpr (kUnits > 1) stage(1);
    sync_consumers();
    auto next = tile_epilogue.take(buffer(0));
    repeat<kUnits, Known::kConfig.is_short()>([&](int unit) VERGLAS_INLINED {
      const auto taken = next;
      sync_consumers();
      if (unit + 1 < kUnits) next = tile_epilogue.take(buffer(unit + 1));
      if (unit + 2 < kUnits) stage(unit + 2);
      tile_epilogue.finish(taken, 16 * unit, 16 * (unit + 1), factors.prob);
      return 16 * (unit + 1) < tile.rows;
    });
  }

  __device__ __forceinline__ void finish_unrounded(const Epilogue& e, const float (&acc)[2][Tokens / 2],
                                                   const WorkTile& tile, uint32_t thread) {
    const bool is_wide = e.dtype == DType::float32;
    TileEpilogue<kColumns, kConsumers, 16, true, RuntimeConfig> tile_epilogue(e, tile, thread);
#pragma unroll 1
    for (int token = 0; token < tile.rows; token += 16) {
      const StagedRows<kColumns> staged{staging[is_wide ? 0 : token / 16 % 2], e.dtype};
      float unit[2][8];
      with_constant<0, Tokens - 16, 16>(
          token, [&](auto first) { unrolled<16>([&](int n) { unit[n / 8][n % 8] = acc[n / 8][first / 2 + n % 8]; }); });
      if (is_wide) {
        unrolled<16>([&](int n) {
          const int column = first_column(thread) + n / 8 * 64 + n / 2 % 2 * 8 + thread % 32 / 4;
          *reinterpret_cast<float*>(staged.memory + staged.offset(token_of(n % 8, thread), column)) =
              unit[n / 8][n % 8];
        });
      } else {
        with_half_type(e.dtype, [&]<class T>(T) {
          stage_pairs(staged, thread,
                      [&](int slab, int i) { return gpu::pack<T>(unit[slab][2 * i], unit[slab][2 * i + 1]); });
        });
      }
      sync_consumers();
      tile_epilogue.finish(staged, token, factors.prob);
      if (is_wide) sync_consumers();
    }
  }
};

}  // namespace verglas::hopper::gemm
