// Passes accumulators whose columns are tokens through the epilogue.
#pragma once

#include "engines/hopper/matmul/pending_rows.cuh"

namespace verglas::hopper::gemm {

/// The accumulators are transposed through shared memory, in units of 16 tokens, and each unit then goes through the
/// epilogue.
template <int Tokens>
struct TransposedOutput : UnitStaging<Tokens> {
  using UnitStaging<Tokens>::buffers, UnitStaging<Tokens>::factors;

  template <class Mainloop>
  __device__ __forceinline__ void finish(Mainloop& mainloop, float (&acc)[2][Tokens / 2], const Arguments& args,
                                         const WorkTile& tile, int warp, RowProbs probs) {
    const uint32_t thread = gpu::opaque_thread_index();
    const bool overlaps = HasPendingRows<Mainloop> && PendingRows<Tokens>::takes(args);
    if (!overlaps && thread < Tokens) factors.prob[thread] = thread < 128 ? probs.first : probs.second;
    if (args.linear.changes(tile))
      scale(acc, args, tile, warp, thread, overlaps && PendingRows<Tokens>::pairs_slabs(args));
    UnitPairs units[kUnits];
    if constexpr (HasPendingRows<Mainloop>) {
      if (overlaps) {
        // The next tile's factors will replace these.
        if (args.linear.changes(tile)) sync_consumers();
        round(acc, units);
        return mainloop.pending.take(units, *this, args.epilogue, tile, probs);
      }
      // Nothing is pending, but without this the compiler would keep the registers.
      mainloop.pending = {};
    }
    if (Mainloop::Usual::include(args.epilogue.config)) {
      round(acc, units);
      Mainloop::Usual::follow(
          args.epilogue,
          [&]<class Known>(const Epilogue& e, Known) VERGLAS_INLINED { finish_rounded<Known>(e, units, tile, thread); },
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

  __device__ __forceinline__ static void round(const float (&acc)[2][Tokens / 2], UnitPairs (&units)[kUnits]) {
    unrolled<Tokens / 2>([&](int n) {
      const float* pair = acc[n % 2] + n / 2 * 2;
      units[n / 8][n % 2][n / 2 % 4] = gpu::pack<gpu::bf16>(pair[0], pair[1]);
    });
  }

  __device__ __forceinline__ void scale(float (&acc)[2][Tokens / 2], const Arguments& args, const WorkTile& tile,
                                        int warp, uint32_t thread, bool pairs_slabs) {
    const auto column = [&](int i) {
      const int group = warp / 4, slab = i / 2;
      return half_start<kColumns>(args.epilogue, tile.column_tile, pairs_slabs ? slab : group) +
             (pairs_slabs ? group : slab) * 64 + warp % 4 * 16 + i % 2 * 8 + thread % 32 / 4;
    };
    float bias[4];
    unrolled<4>([&](int i) { bias[i] = args.linear.bias(tile.expert, column(i)); });
    if (args.linear.scales_columns()) {
      unrolled<4>([&](int i) {
        const float scale = args.linear.column_scale(tile.expert, column(i));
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

  // A software pipeline: while one unit goes through the epilogue, the next is read from shared memory and the one
  // after it is written there.
  template <class Known>
  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const UnitPairs (&units)[kUnits],
                                                 const WorkTile& tile, uint32_t thread) {
    TileEpilogue<kColumns, kConsumers, 16, true, Known> tile_epilogue(e, tile, thread);
    const auto stage = [&](int unit) VERGLAS_INLINED {
      with_constant<0, kUnits - 1, 1>(unit,
                                      [&](auto known) { stage_unit(this->buffer_of(known), thread, units[known]); });
    };
    stage(0);
    if constexpr (kUnits > 1) stage(1);
    sync_consumers();
    auto next = tile_epilogue.take(this->buffer_of(0));
    repeat<kUnits, Known::kConfig.is_short()>([&](int unit) VERGLAS_INLINED {
      const auto taken = next;
      sync_consumers();
      if (unit + 1 < kUnits) next = tile_epilogue.take(this->buffer_of(unit + 1));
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
      const StagedRows<kColumns> staged{buffers[is_wide ? 0 : token / 16 % 2], e.dtype};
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
          UnitPairs pairs;
          unrolled<8>(
              [&](int n) { pairs[n / 4][n % 4] = gpu::pack<T>(unit[n / 4][n % 4 * 2], unit[n / 4][n % 4 * 2 + 1]); });
          stage_unit(staged, thread, pairs);
        });
      }
      sync_consumers();
      tile_epilogue.finish(staged, token, factors.prob);
      if (is_wide) sync_consumers();
    }
  }
};

}  // namespace verglas::hopper::gemm
