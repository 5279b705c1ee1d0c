// The `hopper` engine's matmul kernel: persistent, with one warp that copies, three that help it, and two warpgroups
// that multiply and then run the stages. `Operands` says how a step is copied and multiplied.
#pragma once

#include "device/async_copy.cuh"
#include "device/launch.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

constexpr int kThreads = kConsumers + kWarpgroupThreads, kHelpers = 3;

template <class Operands>
__device__ __forceinline__ void consume(Shared<Operands>& shared, const Arguments& args, int warp) {
  Cursor<Operands> cursor(shared, args);
  for_each_job<Operands>(args, [&](const Job& job) VERGLAS_INLINED {
    // Sums that were left undefined would hold their registers through the previous job's epilogue.
    float sums[2][Operands::kTokens / 2] = {};
    // The number of tokens is a constant only where it is wgmma's N.
    if constexpr (requires { Operands::multiply(sums, cursor, args, job, 0); }) {
      Operands::multiply(sums, cursor, args, job, warp / 4);
    } else if (job.steps > 0) {
      with_constant<Operands::kUnit, Operands::kTokens, Operands::kUnit>(job.tokens, [&](auto tokens) VERGLAS_INLINED {
        Operands::template multiply<decltype(tokens)::value>(sums, cursor, args, job, warp / 4);
      });
    }
    shared.results.template finish<Operands>(sums, args, job, warp);
  });
  tma_wait_read<0>();
}

/// Brings to the L2 cache what the GLU's backward pass will read for this job.
__device__ inline void prefetch_c(const Epilogue& e, const Job& job) {
  const int lane = threadIdx.x % 32;
  const int64_t column = int64_t{job.column_tile} * kColumns + lane % 8 * 32;
  if (column >= e.width) return;
  const GluSpans<32> spans(e.options, {0, job.begin + lane / 8, column, e.width});
  const std::byte* gates = address_of<true>(e.c, spans.first);
  const bool has_values = e.options.is_gated() && spans.second.column < spans.second.end;
  const int64_t to_values = has_values ? (spans.second.column - spans.first.column) * e.c.column_stride : 0;
#pragma unroll 1
  for (int row = lane / 8; row < job.rows; row += 4, gates += 4 * e.c.row_stride) {
    gpu::prefetch_to_l2(gates);
    gpu::prefetch_to_l2(gates + to_values);
  }
}

template <class Operands>
__device__ __forceinline__ void produce(Shared<Operands>& shared, const Arguments& args) {
  Cursor<Operands> cursor(shared, args);
  for_each_job<Operands>(args, [&](const Job& job) {
    if (job.steps == 0) return;
    const Loader loader(args, job);
    const int step_for_c = args.epilogue.glu == GluPass::backward ? max(job.steps - 6, 0) : -1;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      cursor.wait_until_empty();
      if (elect_one()) {
        cursor.full().arrive_expecting(2 * Operands::kHalfBytes +
                                       (args.tokens ? 0 : job.tokens * Operands::kTokenBytes));
        Operands::load(loader, step, cursor.slot(), cursor.full());
      }
      __syncwarp();
      if (step == step_for_c) prefetch_c(args.epilogue, job);
    }
  });
}

/// TMA can fetch neither gathered rows nor a step's scales, which are a narrow column. So three warps do.
template <class Operands>
__device__ __forceinline__ void help(Shared<Operands>& shared, const Arguments& args, int helper) {
  constexpr int kPeriod = Operands::kTakesTurns ? kHelpers : 1;
  Cursor<Operands> cursor(shared, args);
  int turn = helper % kPeriod;
  for_each_job<Operands>(args, [&](Job job) {
    int first_line = 0;
    if constexpr (!Operands::kTakesTurns) {
      const int share = gpu::ceil_div(job.tokens, 16 * kHelpers) * 16;
      first_line = helper * share;
      job.begin += first_line;
      job.rows = min(job.rows - first_line, share);
      job.tokens = min(job.tokens - first_line, share);
    }
    typename Operands::template Rows<Operands::kTokens> rows = {};
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      if (--turn >= 0) continue;
      turn = kPeriod - 1;
      Operands::find_rows(rows, args, job, step, step < kPeriod);
      const typename Operands::Scales scales(args, job, step, rows);
      cursor.wait_until_empty();
      if (args.tokens) {
        Operands::gather(rows, args, job, step, cursor.slot().x + first_line * 128);
        expect_copies(cursor.full());
      }
      scales.publish(cursor.extra(), args);
      cursor.full().arrive_as_warp();
    }
  });
}

template <class Operands>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Operands>*>(memory);
  const int warp = warp_index();
  const bool has_helpers = !std::is_empty_v<typename Operands::Extra> || args.tokens;
  // Few tokens leave the consumers with registers to spare.
  constexpr bool kTradesRegisters = Operands::kTokens > 64;
  if (threadIdx.x < Operands::kSlots) {
    shared.full[threadIdx.x].init(1 + (!has_helpers ? 0 : Operands::kTakesTurns ? 1 : kHelpers));
    shared.empty[threadIdx.x].init(args.cluster * kConsumers / 32);
    fence_barrier_init();
  }
  sync_cluster();
  gpu::await_previous_kernel();
  if (warp < kConsumers / 32) {
    if constexpr (kTradesRegisters) grow_registers<232>();
    consume(shared, args, warp);
    // No block may leave while another can still arrive at its barriers.
    sync_cluster();
  } else {
    if constexpr (kTradesRegisters) shrink_registers<40>();
    if (warp == kConsumers / 32) {
      produce(shared, args);
    } else if (has_helpers) {
      help(shared, args, warp % 4 - 1);
    }
    sync_cluster();
  }
}

template <class Operands>
Variant variant_of(std::string_view name) {
  static_assert(sizeof(Shared<Operands>) <= 227 * 1024);
  const auto launch = [](Arguments& args, int blocks, const Call& call) {
    const gpu::DeviceGuard guard(call.device());
    Operands::make_maps(args);
    gpu::launch(multiply_tiles<Operands>, {dim3(blocks), kThreads, sizeof(Shared<Operands>), args.cluster, true}, call,
                args);
  };
  return {name, {Operands::kTokens, Operands::kUnit}, launch};
}

}  // namespace verglas::hopper::gemm
