// The `hopper` engine's matmul kernel: persistent, with one warp that copies, three that help it, and two warpgroups
// that multiply and then run the stages. `Operands` says how a step is copied and multiplied.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

template <class Operands>
__device__ __forceinline__ void consume(Shared<Operands>& shared, const Arguments& args) {
  Cursor<Operands> cursor(shared, args);
  Operands operands;
#pragma unroll 1
  while (const Job* queued = shared.jobs.peek()) {
    const int group = warp_index() / 4;
    Job job = *queued;
    job.tokens = uniform(job.tokens);
    job.steps = uniform(job.steps);
    cursor.prepare_releases();
    const float prob = glu_prob(args.epilogue, job, threadIdx.x);
    // Sums that were left undefined would hold their registers through the previous job's epilogue.
    float sums[2][Operands::kTokens / 2] = {};
    if (job.steps == 0 || !uniform(Operands::has_work(args, job, group))) {
      cursor.pass_over(job.steps);
    } else if constexpr (requires { operands.multiply(sums, cursor, args, job, 0); }) {
      operands.multiply(sums, cursor, args, job, group);
    } else {
      // The number of tokens is wgmma's N.
      with_constant<Operands::kUnit, Operands::kTokens, Operands::kUnit>(job.tokens, [&](auto tokens) VERGLAS_INLINED {
        operands.template multiply<decltype(tokens)::value>(sums, cursor, args, job, group);
      });
    }
    // Reading it again frees its registers for the products.
    job = shared.jobs.pop();
    shared.results.finish(operands, sums, args, job, warp_index(), prob);
  }
  operands.end(args);
}

template <class Operands>
__device__ __forceinline__ void produce(Shared<Operands>& shared, const Arguments& args) {
  Cursor<Operands> cursor(shared, args);
  shared.jobs.template lead<Operands>(args, [&](const Job& job) {
    if (job.steps == 0) return;
    const Loader loader(args, job);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      cursor.wait_until_empty();
      if (elect_one()) {
        cursor.full().arrive_expecting(2 * Operands::kHalfBytes +
                                       (args.tokens ? 0 : job.tokens * Operands::kTokenBytes));
        Operands::load(loader, step, cursor.slot(), cursor.full());
      }
      __syncwarp();
    }
  });
}

/// How many helpers have a part in each step.
template <class Operands>
__device__ int helpers_each(const Arguments& args) {
  return args.tokens ? kHelpers : std::is_empty_v<typename Operands::Extra> ? 0 : 1;
}

/// TMA can fetch neither gathered rows nor the weights' scales in a step, which are a narrow column. So three warps do.
template <class Operands>
__device__ __forceinline__ void help(Shared<Operands>& shared, const Arguments& args, int helper) {
  Cursor<Operands> cursor(shared, args);
  int turn = helper;
#pragma unroll 1
  while (shared.jobs.peek() != nullptr) {
    const Job job = shared.jobs.pop();
    if (job.steps == 0) continue;
    typename Operands::Scales scales(args, job);
    typename Operands::template Gather<Operands::kTokens> gather(args, helper);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      const bool is_turn = --turn < 0;
      if (is_turn) turn = kHelpers - 1;
      if (!is_turn && !args.tokens) continue;
      if (args.tokens) gather.find(args, job, step);
      if (is_turn) scales.read(args, job, step);
      cursor.wait_until_empty();
      if (args.tokens) {
        gather.copy(args, job, step, cursor.slot().x);
        expect_copies(cursor.full());
      }
      if (is_turn) scales.publish(cursor.extra(), args);
      cursor.full().arrive_as_warp();
    }
  }
}

template <class Operands>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Operands>*>(memory);
  const int warp = warp_index();
  const bool has_helpers = helpers_each<Operands>(args) > 0;
  // Few tokens leave the consumers with registers to spare.
  constexpr bool kTradesRegisters = Operands::kTokens > 64;
  if (threadIdx.x < Operands::kSlots) {
    shared.full[threadIdx.x].init(1 + helpers_each<Operands>(args));
    shared.empty[threadIdx.x].init(args.cluster * kConsumers / 32);
    if (threadIdx.x == 0) shared.jobs.init(kConsumers + (has_helpers ? 32 * kHelpers : 0));
    fence_barrier_init();
  }
  sync_cluster();
  gpu::await_previous_kernel();
  if (warp < kConsumers / 32) {
    if constexpr (kTradesRegisters) grow_registers<232>();
    consume(shared, args);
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
