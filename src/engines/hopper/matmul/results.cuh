// From the consumers' sums to the stages, a few tokens at a time through shared memory.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

__device__ inline void sync_consumers() { sync_threads(1, kConsumers); }

/// A warp's sums for 16 tokens: [slab][register of D].
struct Unit {
  float sums[2][8];

  __device__ __forceinline__ void scale(const float* scales, const float* bias_scales, const float (&bias)[4]) {
    unrolled<16>([&](int n) {
      const int slab = n / 8, i = n % 8, token = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      sums[slab][i] = fmaf(scales[token], sums[slab][i], bias_scales[token] * bias[2 * slab + i / 2 % 2]);
    });
  }

  /// Transposes into rows of tokens. The warp's first column is `first`.
  __device__ __forceinline__ void stage(const StagedRows<kColumns>& staged, int first) const {
    const int lane = threadIdx.x % 32;
    if (staged.dtype == DType::float32) {
      return unrolled<16>([&](int n) {
        const int slab = n / 8, i = n % 8;
        const int offset =
            staged.offset(i / 4 * 8 + lane % 4 * 2 + i % 2, first + 64 * slab + i / 2 % 2 * 8 + lane / 4);
        *reinterpret_cast<float*>(staged.memory + offset) = sums[slab][i];
      });
    }
    const uint32_t address =
        shared_address(staged.memory) + staged.offset(lane / 16 * 8 + lane % 8, first + lane / 8 % 2 * 8);
    with_half_type(staged.dtype, [&]<class T>(T) {
      unrolled<2>([&](int slab) {
        uint32_t pairs[4];
        unrolled<4>([&](int i) { pairs[i] = gpu::pack<T>(sums[slab][2 * i], sums[slab][2 * i + 1]); });
        store_matrices<true>(address + 128 * slab, pairs);
      });
    });
  }
};

/// For sums that have tokens along their columns.
template <int Tokens>
struct TransposedResults {
  /// Two buffers of 16 rows of 16-bit values, or one of float32.
  alignas(128) std::byte staging[2][16 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(float (&sums)[2][Tokens / 2], const Arguments& args, const Job& job,
                                         int warp) {
    Operands::Usual::dispatch(args.epilogue,
                              [&](const Epilogue& e) VERGLAS_INLINED { finish_as(e, sums, args, job, warp); });
  }

 private:
  __device__ __forceinline__ void finish_as(const Epilogue& e, float (&sums)[2][Tokens / 2], const Arguments& args,
                                            const Job& job, int warp) {
    const bool is_wide = e.dtype == DType::float32, is_scaled = !args.linear.is_identity();
    float bias[4] = {};
    if (is_scaled) {
      const int64_t column = half_start<kColumns>(e, job.column_tile, warp / 4) + warp % 4 * 16 + threadIdx.x % 32 / 4;
      unrolled<4>([&](int i) { bias[i] = args.linear.bias(job, column + i / 2 * 64 + i % 2 * 8); });
    }
    args.linear.find_factors(factors, e, job, threadIdx.x);
    int thread = threadIdx.x;
    recompute_from(thread);
    TileFinisher<kColumns, kConsumers, true> finisher(e, job, thread);
    sync_consumers();
#pragma unroll 1
    for (int token = 0; token < job.rows; token += 16) {
      const StagedRows<kColumns> staged{staging[is_wide ? 0 : token / 16 % 2], e.dtype};
      Unit unit;
      with_constant<0, Tokens - 16, 16>(token, [&](auto first) {
        unrolled<16>([&](int n) { unit.sums[n / 8][n % 8] = sums[n / 8][first / 2 + n % 8]; });
      });
      if (is_scaled) unit.scale(factors.scale + token, factors.bias + token, bias);
      unit.stage(staged, warp / 4 * 128 + warp % 4 * 16);
      sync_consumers();
      finisher.finish(staged, token, 16, factors.prob);
      if (is_wide) sync_consumers();
    }
    sync_consumers();
  }
};

/// For sums that have tokens along their rows, in two slabs of 64, and results of 16 bits. The two warps that hold the
/// halves of the same rows finish them together, eight at a time.
template <int Tokens>
struct UprightResults {
  alignas(128) std::byte staging[4][8 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(float (&sums)[2][64], const Arguments& args, const Job& job, int warp) {
    args.linear.find_factors(factors, args.epilogue, job, threadIdx.x);
    sync_consumers();
    if (!args.linear.is_identity() && job.has_sums) scale(sums, args, job, warp);
    // [eight rows][eight columns]
    uint32_t pairs[4][16];
    with_half_type(args.epilogue.dtype, [&]<class T>(T) {
      unrolled<64>([&](int n) {
        const float* two = sums[n / 32] + n % 16 * 4 + n / 16 % 2 * 2;
        pairs[n / 16][n % 16] = gpu::pack<T>(two[0], two[1]);
      });
    });
    Operands::Usual::dispatch(args.epilogue,
                              [&](const Epilogue& e) VERGLAS_INLINED { finish_as(e, pairs, job, warp); });
    sync_consumers();
  }

 private:
  __device__ static int first_row(int warp, int eight) { return eight / 2 * 64 + warp % 4 * 16 + eight % 2 * 8; }

  __device__ __forceinline__ void scale(float (&sums)[2][64], const Arguments& args, const Job& job, int warp) const {
    const int64_t first = half_start<kColumns>(args.epilogue, job.column_tile, warp / 4) + threadIdx.x % 4 * 2;
    unrolled<32>([&](int n) {
      const float bias = args.linear.bias(job, first + n / 2 * 8 + n % 2);
      unrolled<4>([&](int eight) {
        const int row = first_row(warp, eight) + threadIdx.x % 32 / 4;
        float& sum = sums[eight / 2][n / 2 * 4 + eight % 2 * 2 + n % 2];
        sum = fmaf(factors.scale[row], sum, factors.bias[row] * bias);
      });
    });
  }

  __device__ __forceinline__ void finish_as(const Epilogue& e, uint32_t (&pairs)[4][16], const Job& job, int warp) {
    const int lane = threadIdx.x % 32;
    const StagedRows<kColumns> staged{staging[warp % 4], e.dtype};
    TileFinisher<kColumns, 64, true> finisher(e, job, warp / 4 * 32 + lane);
#pragma unroll 1
    for (int eight = 0; eight < 4 && first_row(warp, eight) < job.rows; ++eight) {
      if (eight > 0) sync_threads(2 + warp % 4, 64);
      unrolled<4>([&](int j) {
        store_matrices(shared_address(staged.memory) + staged.offset(lane % 8, warp / 4 * 128 + 32 * j + lane / 8 * 8),
                       {pairs[0][4 * j], pairs[0][4 * j + 1], pairs[0][4 * j + 2], pairs[0][4 * j + 3]});
      });
      // The rest move down, since registers cannot be indexed.
      unrolled<48>([&](int n) { pairs[n / 16][n % 16] = pairs[n / 16 + 1][n % 16]; });
      sync_threads(2 + warp % 4, 64);
      finisher.finish(staged, first_row(warp, eight), 8, factors.prob);
    }
  }
};

}  // namespace verglas::hopper::gemm
