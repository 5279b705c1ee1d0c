// From sums that have tokens along their rows to the stages.
#pragma once

#include "engines/hopper/matmul/pipeline.cuh"

namespace verglas::hopper::gemm {

/// The sums are two slabs of 64 tokens. The two warps that hold the halves of the same rows are a team, and finish them
/// eight at a time, or four in float32.
template <int Tokens>
struct UprightResults {
  alignas(128) std::byte staging[4][8 * kColumns * 2];
  RowFactors<Tokens> factors;

  template <class Operands>
  __device__ __forceinline__ void finish(Operands& /*operands*/, float (&sums)[2][64], const Arguments& args,
                                         const Job& job, int /*warp*/, float prob) {
    const uint32_t thread = gpu::forgotten_thread();
    if (thread < Tokens) factors.prob[thread] = prob;
    if (args.linear.changes(job)) args.linear.find_factors(factors, job, thread);
    sync_consumers();
    if (args.linear.changes(job)) scale(sums, args, job, thread);
    if (Operands::Usual::include(args.epilogue.recipe)) {
      // [eight rows][eight columns]
      uint32_t pairs[4][16];
      unrolled<64>([&](int n) {
        const float2 two = pair_of(sums, n / 16, n % 16);
        pairs[n / 16][n % 16] = gpu::pack<gpu::bf16>(two.x, two.y);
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
  __device__ static int first_row(uint32_t thread, int eight) {
    return eight / 2 * 64 + thread / 32 % 4 * 16 + eight % 2 * 8;
  }

  __device__ static float2 pair_of(const float (&sums)[2][64], int eight, int columns) {
    const float* first = sums[eight / 2] + columns * 4 + eight % 2 * 2;
    return {first[0], first[1]};
  }
  __device__ static uint32_t place_in_team(uint32_t thread) { return thread / 128 * 32 + thread % 32; }
  __device__ static void sync_team(uint32_t thread) { sync_threads(2 + thread / 32 % 4, 64); }

  // Each lane reads four of the warp's 128 biases.
  __device__ __forceinline__ void scale(float (&sums)[2][64], const Arguments& args, const Job& job,
                                        uint32_t thread) const {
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

  // `pair(i)` gives this lane's two of the i-th eight columns, rounded.
  template <class Pair>
  __device__ __forceinline__ static void stage_pairs(const StagedRows<kColumns>& staged, uint32_t thread, Pair pair) {
    unrolled<4>([&](int j) {
      store_matrices(
          shared_address(staged.memory) + staged.offset(thread % 8, thread / 128 * 128 + 32 * j + thread % 32 / 8 * 8),
          {pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3)});
    });
  }

  template <class Known>
  __device__ __forceinline__ void finish_rounded(const Epilogue& e, const uint32_t (&pairs)[4][16], const Job& job,
                                                 uint32_t thread) {
    const StagedRows<kColumns> staged{staging[thread / 32 % 4], e.dtype};
    TileFinisher<kColumns, 64, 8, true, Known> finisher(e, job, place_in_team(thread));
    const auto stage = [&](int eight) VERGLAS_INLINED {
      with_constant<0, 3, 1>(eight,
                             [&](auto known) { stage_pairs(staged, thread, [&](int i) { return pairs[known][i]; }); });
    };
    stage(0);
    repeat<4, Known::kRecipe.is_short()>([&](int eight) VERGLAS_INLINED {
      if (first_row(thread, eight) >= job.rows) return false;
      sync_team(thread);
      const auto taken = finisher.take(staged);
      sync_team(thread);
      if (eight < 3) stage(eight + 1);
      finisher.finish(taken, first_row(thread, eight), factors.prob);
      return true;
    });
  }

  __device__ __forceinline__ void finish_sums(const Epilogue& e, const float (&sums)[2][64], const Job& job,
                                              uint32_t thread) {
    const StagedRows<kColumns> staged{staging[thread / 32 % 4], e.dtype};
    TileFinisher<kColumns, 64, 8, true, AnyRecipe> finisher(e, job, place_in_team(thread));
    const int count = e.dtype == DType::float32 ? 4 : 8;
#pragma unroll 1
    for (int row = 0; row < 32 && first_row(thread, row / 8) < job.rows; row += count) {
      float2 pairs[16];
      with_constant<0, 3, 1>(row / 8,
                             [&](auto eight) { unrolled<16>([&](int i) { pairs[i] = pair_of(sums, eight, i); }); });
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
      sync_team(thread);
      finisher.finish(staged, first_row(thread, row / 8) + row % 8, factors.prob, count);
      sync_team(thread);
    }
  }
};

}  // namespace verglas::hopper::gemm
