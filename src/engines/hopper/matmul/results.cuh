// From the consumers' sums to the stages, a few tokens at a time through shared memory.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

__device__ inline void sync_consumers() { sync_threads(1, kConsumers); }

/// For sums that have tokens along their columns. They are transposed, and finished, in units of 16 tokens.
/// `RoundsFirst` makes room for stages that need many registers.
template <int Tokens, bool RoundsFirst = false>
struct TransposedResults {
  /// Two buffers of 16 rows of 16-bit values, or one of float32.
  alignas(128) std::byte staging[2][16 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(float (&sums)[2][Tokens / 2], const Arguments& args, const Job& job,
                                         int warp) {
    float bias[4] = {};
    if (!args.linear.is_identity()) {
      const int64_t column =
          half_start<kColumns>(args.epilogue, job.column_tile, warp / 4) + warp % 4 * 16 + threadIdx.x % 32 / 4;
      unrolled<4>([&](int i) { bias[i] = args.linear.bias(job, column + i / 2 * 64 + i % 2 * 8); });
    }
    int thread = threadIdx.x;
    recompute_from(thread);
    args.linear.find_factors(factors, args.epilogue, job, thread);
    sync_consumers();
    if (!args.linear.is_identity()) scale(sums, bias, thread);
    if constexpr (!RoundsFirst) {
      Operands::Usual::dispatch(args.epilogue,
                                [&](const Epilogue& e) VERGLAS_INLINED { finish_sums(e, sums, job, thread); });
    } else if (Operands::Usual::include(args.epilogue.recipe)) {
      uint32_t pairs[2][Tokens / 4];
      unrolled<Tokens / 2>([&](int n) {
        pairs[n % 2][n / 2] = gpu::pack<gpu::bf16>(sums[n % 2][n / 2 * 2], sums[n % 2][n / 2 * 2 + 1]);
      });
      Operands::Usual::follow(args.epilogue,
                              [&](const Epilogue& e) VERGLAS_INLINED { finish_rounded(e, pairs, job, thread); });
    } else {
      finish_sums(args.epilogue, sums, job, thread);
    }
    sync_consumers();
  }

 private:
  // Sum 8 u + i of a slab is that of token 16 u + token_of(i), and of the lane's column 8 (i / 2 % 2).
  __device__ static int token_of(int i, int thread) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }
  __device__ static int first_column(int thread) { return thread / 128 * 128 + thread / 32 % 4 * 16; }

  __device__ __forceinline__ void scale(float (&sums)[2][Tokens / 2], const float (&bias)[4], int thread) const {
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
  __device__ __forceinline__ static void stage_pairs(const StagedRows<kColumns>& staged, int thread, Pair pair) {
    const int offset = staged.offset(thread % 32 / 16 * 8 + thread % 8, first_column(thread) + thread / 8 % 2 * 8);
    unrolled<2>([&](int slab) {
      store_matrices<true>(shared_address(staged.memory) + offset + 128 * slab,
                           {pair(slab, 0), pair(slab, 1), pair(slab, 2), pair(slab, 3)});
    });
  }

  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const uint32_t (&pairs)[2][Tokens / 4],
                                                 const Job& job, int thread) {
    TileFinisher<kColumns, kConsumers, true, true> finisher(e, job, thread);
#pragma unroll 1
    for (int token = 0; token < job.rows; token += 16) {
      const StagedRows<kColumns> staged{staging[token / 16 % 2], e.dtype};
      with_constant<0, Tokens - 16, 16>(token, [&](auto first) {
        stage_pairs(staged, thread, [&](int slab, int i) { return pairs[slab][first / 4 + i]; });
      });
      sync_consumers();
      finisher.finish(staged, token, 16, factors.prob);
    }
  }

  __device__ __forceinline__ void finish_sums(const Epilogue& e, const float (&sums)[2][Tokens / 2], const Job& job,
                                              int thread) {
    const bool is_wide = e.dtype == DType::float32;
    TileFinisher<kColumns, kConsumers, true> finisher(e, job, thread);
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
      finisher.finish(staged, token, 16, factors.prob);
      if (is_wide) sync_consumers();
    }
  }
};

/// For sums that have tokens along their rows, in two slabs of 64, and results of 16 bits. The two warps that hold the
/// halves of the same rows finish them together, eight at a time.
template <int Tokens>
struct UprightResults {
  alignas(128) std::byte staging[4][8 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(float (&sums)[2][64], const Arguments& args, const Job& job, int /*warp*/) {
    int thread = threadIdx.x;
    recompute_from(thread);
    args.linear.find_factors(factors, args.epilogue, job, thread);
    sync_consumers();
    if (!args.linear.is_identity() && job.has_sums) scale(sums, args, job, thread);
    // [eight rows][eight columns]
    uint32_t pairs[4][16];
    with_half_type(args.epilogue.dtype, [&]<class T>(T) {
      unrolled<64>([&](int n) {
        const float* two = sums[n / 32] + n % 16 * 4 + n / 16 % 2 * 2;
        pairs[n / 16][n % 16] = gpu::pack<T>(two[0], two[1]);
      });
    });
    Operands::Usual::dispatch(args.epilogue,
                              [&](const Epilogue& e) VERGLAS_INLINED { finish_as(e, pairs, job, thread); });
    sync_consumers();
  }

 private:
  __device__ static int first_row(int thread, int eight) {
    return eight / 2 * 64 + thread / 32 % 4 * 16 + eight % 2 * 8;
  }

  // Each lane reads four of the warp's 128 biases.
  __device__ __forceinline__ void scale(float (&sums)[2][64], const Arguments& args, const Job& job, int thread) const {
    const int64_t first = half_start<kColumns>(args.epilogue, job.column_tile, thread / 128) + thread % 32;
    float biases[4], scales[4], bias_scales[4];
    unrolled<4>([&](int i) {
      biases[i] = args.linear.bias(job, first + 32 * i);
      scales[i] = factors.scale[first_row(thread, i) + thread % 32 / 4];
      bias_scales[i] = factors.bias[first_row(thread, i) + thread % 32 / 4];
    });
    unrolled<32>([&](int n) {
      const float bias = __shfl_sync(gpu::kAllLanes, biases[n / 8], n / 2 % 4 * 8 + thread % 4 * 2 + n % 2);
      unrolled<4>([&](int eight) {
        float& sum = sums[eight / 2][n / 2 * 4 + eight % 2 * 2 + n % 2];
        sum = fmaf(scales[eight], sum, bias_scales[eight] * bias);
      });
    });
  }

  __device__ __forceinline__ void finish_as(const Epilogue& e, uint32_t (&pairs)[4][16], const Job& job, int thread) {
    const int lane = thread % 32, team = thread / 32 % 4, half = thread / 128;
    const StagedRows<kColumns> staged{staging[team], e.dtype};
    TileFinisher<kColumns, 64, true> finisher(e, job, 32 * half + lane);
#pragma unroll 1
    for (int eight = 0; eight < 4 && first_row(thread, eight) < job.rows; ++eight) {
      if (eight > 0) sync_threads(2 + team, 64);
      unrolled<4>([&](int j) {
        store_matrices(shared_address(staged.memory) + staged.offset(lane % 8, 128 * half + 32 * j + lane / 8 * 8),
                       {pairs[0][4 * j], pairs[0][4 * j + 1], pairs[0][4 * j + 2], pairs[0][4 * j + 3]});
      });
      // The rest move down, since registers cannot be indexed.
      unrolled<48>([&](int n) { pairs[n / 16][n % 16] = pairs[n / 16 + 1][n % 16]; });
      sync_threads(2 + team, 64);
      finisher.finish(staged, first_row(thread, eight), 8, factors.prob);
    }
  }
};

}  // namespace verglas::hopper::gemm
