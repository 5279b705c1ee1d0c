// The `hopper` engine's matmul kernel: persistent, with one warp that copies and two warpgroups that multiply and then
// run the stages. `Operands` says how a step is copied and multiplied.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

constexpr int kThreads = kConsumers + kWarpgroupThreads;

/// Calls `use` with `value`, a multiple of `Step` from `Least` to `Most`, as a compile-time constant.
template <int Least, int Most, int Step, class Use>
__device__ __forceinline__ void with_constant(int value, Use use) {
  constexpr int kMiddle = Least + (Most - Least) / Step / 2 * Step;
  if constexpr (Least == Most) {
    use(std::integral_constant<int, Least>{});
  } else if (value <= kMiddle) {
    with_constant<Least, kMiddle, Step>(value, use);
  } else {
    with_constant<kMiddle + Step, Most, Step>(value, use);
  }
}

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

template <class Operands>
__device__ __forceinline__ void finish(float (&sums)[2][Operands::kTokens / 2], Shared<Operands>& shared,
                                       const Arguments& args, const Epilogue& e, const Job& job, int warp) {
  const bool is_wide = e.dtype == DType::float32, is_scaled = !args.linear.is_identity();
  float bias[4] = {};
  if (is_scaled) {
    const int64_t column = half_start<kColumns>(e, job.column_tile, warp / 4) + warp % 4 * 16 + threadIdx.x % 32 / 4;
    unrolled<4>([&](int i) { bias[i] = args.linear.bias(job, column + i / 2 * 64 + i % 2 * 8); });
  }
  args.linear.find_factors(shared.factors, e, job, threadIdx.x);
  int thread = threadIdx.x;
  recompute_from(thread);
  TileFinisher<kColumns, kConsumers, true> finisher(e, job, thread);
  sync_consumers();
#pragma unroll 1
  for (int token = 0; token < job.rows; token += 16) {
    const StagedRows<kColumns> staged{shared.staging[is_wide ? 0 : token / 16 % 2], e.dtype};
    Unit unit;
    with_constant<0, Operands::kTokens - 16, 16>(token, [&](auto first) {
      unrolled<16>([&](int n) { unit.sums[n / 8][n % 8] = sums[n / 8][first / 2 + n % 8]; });
    });
    if (is_scaled) unit.scale(shared.factors.scale + token, shared.factors.bias + token, bias);
    unit.stage(staged, warp / 4 * 128 + warp % 4 * 16);
    sync_consumers();
    finisher.finish(staged, token, 16, shared.factors.prob);
    if (is_wide) sync_consumers();
  }
  sync_consumers();
}

template <class Operands>
__device__ __forceinline__ void consume(Shared<Operands>& shared, const Arguments& args, int warp) {
  Cursor<Operands> cursor(shared, args.cluster);
  for_each_job<Operands>(args, [&](const Job& job) VERGLAS_INLINED {
    float sums[2][Operands::kTokens / 2];
    if (job.steps > 0) {
      with_constant<Operands::kUnit, Operands::kTokens, Operands::kUnit>(job.tokens, [&](auto tokens) VERGLAS_INLINED {
        Operands::template multiply<decltype(tokens)::value>(sums, cursor, args, job, warp / 4);
      });
    }
    Operands::Usual::dispatch(args.epilogue,
                              [&](const Epilogue& e) VERGLAS_INLINED { finish(sums, shared, args, e, job, warp); });
  });
}

template <class Operands>
__device__ __forceinline__ void produce(Shared<Operands>& shared, const Arguments& args) {
  Cursor<Operands> cursor(shared, args.cluster);
  for_each_job<Operands>(args, [&](const Job& job) {
    if (job.steps == 0) return;
    const Loader loader(args, job);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      cursor.wait_until_empty();
      if (elect_one()) {
        cursor.full().arrive_expecting(2 * Operands::kHalfBytes + job.tokens * 128);
        Operands::load(loader, step, cursor.slot(), cursor.full());
      }
      __syncwarp();
    }
  });
}

/// A step's scales are a narrow column, which TMA cannot fetch. So three warps take turns to gather them.
template <class Operands>
__device__ __forceinline__ void gather_scales(Shared<Operands>& shared, const Arguments& args, int turn) {
  Cursor<Operands> cursor(shared, args.cluster);
  for_each_job<Operands>(args, [&](const Job& job) {
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      if (--turn >= 0) continue;
      turn = 2;
      Operands::help(cursor, args, job, step);
      cursor.full().arrive_as_warp();
    }
  });
}

template <class Operands>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Operands>*>(memory);
  const int warp = warp_index();
  if (threadIdx.x < Operands::kSlots) {
    shared.full[threadIdx.x].init(Operands::kHasHelpers ? 2 : 1);
    shared.empty[threadIdx.x].init(args.cluster * kConsumers / 32);
    fence_barrier_init();
  }
  sync_cluster();
  if (warp < kConsumers / 32) {
    grow_registers<232>();
    consume(shared, args, warp);
    // No block may leave while another can still arrive at its barriers.
    sync_cluster();
  } else {
    shrink_registers<40>();
    if (warp == kConsumers / 32) {
      produce(shared, args);
    } else if constexpr (Operands::kHasHelpers) {
      gather_scales(shared, args, warp % 4 - 1);
    }
    sync_cluster();
  }
}

template <class Operands>
Variant variant_of(std::string_view name) {
  static_assert(sizeof(Shared<Operands>) <= 227 * 1024);
  const auto launch = [](Arguments& args, int blocks, const Call& call) {
    const gpu::DeviceGuard guard(call.device());
    args.w_map = Operands::w_map(args.w);
    args.x_map = Operands::x_map(args.x);
    gpu::launch(multiply_tiles<Operands>, {dim3(blocks), kThreads, sizeof(Shared<Operands>), args.cluster}, call, args);
  };
  return {name, {Operands::kTokens, Operands::kUnit}, Operands::kBestTokens, launch};
}

}  // namespace verglas::hopper::gemm
