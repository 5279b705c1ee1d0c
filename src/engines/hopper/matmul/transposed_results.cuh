// From sums that have tokens along their columns to the stages.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The sums are transposed through shared memory, and finished, in units of 16 tokens.
template <int Tokens>
struct TransposedResults {
  /// Two buffers of 16 rows of 16-bit values, or one of float32.
  alignas(128) std::byte staging[2][16 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(Operands& /*operands*/, float (&sums)[2][Tokens / 2], const Arguments& args,
                                         const Job& job, int warp, float prob) {
    const uint32_t thread = gpu::forgotten_thread();
    if (thread < Tokens) factors.prob[thread] = prob;
    if (args.linear.changes(job)) scale(sums, args, job, warp, thread);
    if (Operands::Usual::include(args.epilogue.recipe)) {
      uint32_t pairs[2][Tokens / 4];
      unrolled<Tokens / 2>([&](int n) {
        pairs[n % 2][n / 2] = gpu::pack<gpu::bf16>(sums[n % 2][n / 2 * 2], sums[n % 2][n / 2 * 2 + 1]);
      });
      Operands::Usual::follow(
          args.epilogue,
          [&]<class Known>(const Epilogue& e, Known) VERGLAS_INLINED { finish_rounded<Known>(e, pairs, job, thread); },
          thread >> 16);
    } else {
      finish_sums(args.epilogue, sums, job, thread);
    }
    sync_consumers();
  }

 private:
  static constexpr int kUnits = Tokens / 16;

  // Sum 8 u + i of a slab is that of token 16 u + token_of(i), and of the lane's column 8 (i / 2 % 2).
  __device__ static int token_of(int i, uint32_t thread) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
  __device__ static int first_column(uint32_t thread) { return thread / 128 * 128 + thread / 32 % 4 * 16; }

  __device__ __forceinline__ void scale(float (&sums)[2][Tokens / 2], const Arguments& args, const Job& job, int warp,
                                        uint32_t thread) {
    const int64_t column =
        half_start<kColumns>(args.epilogue, job.column_tile, warp / 4) + warp % 4 * 16 + thread % 32 / 4;
    float bias[4];
    unrolled<4>([&](int i) { bias[i] = args.linear.bias(job, column + i / 2 * 64 + i % 2 * 8); });
    args.linear.find_factors(factors, job, thread);
    sync_consumers();
    unrolled<Tokens / 16>([&](int unit) {
      unrolled<16>([&](int n) {
        const int slab = n / 8, i = n % 8, token = 16 * unit + token_of(i, thread);
        float& sum = sums[slab][8 * unit + i];
        sum = fmaf(factors.scale[token], sum, factors.bias[token] * bias[2 * slab + i / 2 % 2]);
      });
      asm volatile("" ::: "memory");
    });
  }

  // `pair(slab, i)` gives sums 2 i and 2 i + 1 of the unit, rounded.
  template <class Pair>
  __device__ __forceinline__ static void stage_pairs(const StagedRows<kColumns>& staged, uint32_t thread, Pair pair) {
    const int offset = staged.offset(thread % 32 / 16 * 8 + thread % 8, first_column(thread) + thread / 8 % 2 * 8);
    unrolled<2>([&](int slab) {
      store_matrices<true>(shared_address(staged.memory) + offset + 128 * slab,
                           {pair(slab, 0), pair(slab, 1), pair(slab, 2), pair(slab, 3)});
    });
  }

  // While a unit is finished, the next is read and the one after it staged.
  template <class Known>
  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const uint32_t (&pairs)[2][Tokens / 4],
                                                 const Job& job, uint32_t thread) {
    TileFinisher<kColumns, kConsumers, 16, true, Known> finisher(e, job, thread);
    const auto buffer = [&](int unit) { return StagedRows<kColumns>{staging[unit % 2], e.dtype}; };
    const auto stage = [&](int unit) VERGLAS_INLINED {
      with_constant<0, kUnits - 1, 1>(unit, [&](auto known) {
        stage_pairs(buffer(known), thread, [&](int slab, int i) { return pairs[slab][4 * known + i]; });
      });
    };
    stage(0);
    if constexpr (kUnits > 1) stage(1);
    sync_consumers();
    auto next = finisher.take(buffer(0));
    repeat<kUnits, Known::kRecipe.is_short()>([&](int unit) VERGLAS_INLINED {
      const auto taken = next;
      sync_consumers();
      if (unit + 1 < kUnits) next = finisher.take(buffer(unit + 1));
      if (unit + 2 < kUnits) stage(unit + 2);
      finisher.finish(taken, 16 * unit, factors.prob);
      return 16 * (unit + 1) < job.rows;
    });
  }

  __device__ __forceinline__ void finish_sums(const Epilogue& e, const float (&sums)[2][Tokens / 2], const Job& job,
                                              uint32_t thread) {
    const bool is_wide = e.dtype == DType::float32;
    TileFinisher<kColumns, kConsumers, 16, true, AnyRecipe> finisher(e, job, thread);
#pragma unroll 1
    for (int token = 0; token < job.rows; token += 16) {
      const StagedRows<kColumns> staged{staging[is_wide ? 0 : token / 16 % 2], e.dtype};
      float unit[2][8];
      with_constant<0, Tokens - 16, 16>(token, [&](auto first) {
        unrolled<16>([&](int n) { unit[n / 8][n % 8] = sums[n / 8][first / 2 + n % 8]; });
      });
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
      finisher.finish(staged, token, factors.prob);
      if (is_wide) sync_consumers();
    }
  }
};

}  // namespace verglas::hopper::gemm
