// The `hopper` engine's GEMM kernel. It is persistent and warp-specialised:
//
//   producer    one warp takes work tiles from the scheduler, passes them on, and loads each k-tile by TMA
//   helpers     three warps load what TMA cannot: gathered rows, and the weights' scales
//   consumers   two warpgroups run the mainloop, and then the epilogue, which may overlap their next mainloop
//
// The GEMM is grouped: each work tile belongs to one expert. It has up to `Mainloop::kTokens` tokens, which are rows of
// x and y, and 256 columns of y, which are rows of the weights. The consumers are cooperative: each takes 128 of the
// columns. Most mainloops swap A and B, so that the tokens are wgmma's N (see arguments.cuh). `args.tokens` holds the
// gather indices, if any, while `tile.tokens` is that N.
//
// `Mainloop` says how a k-tile is loaded and multiplied, for one kind of operands. `RowMajorLoads` in loads.cuh has the
// members that a mainloop may replace, and mainloop_16_bit.cuh the simplest mainloops.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

template <class Mainloop>
__device__ __forceinline__ void consume(Shared<Mainloop>& shared, const Arguments& args) {
  StageIterator<Mainloop> stages(shared, args);
  Mainloop mainloop;
#pragma unroll 1
  while (const WorkTile* queued = shared.tiles.peek()) {
    const int group = warp_index() / 4;
    WorkTile tile = *queued;
    tile.tokens = uniform(tile.tokens);
    tile.k_tiles = uniform(tile.k_tiles);
    stages.prepare_releases();
    const auto probs = RowProbs::of<HasPendingRows<Mainloop>>(args.epilogue, tile);
    // Accumulators that were left undefined would hold their registers through the previous work tile's epilogue.
    float acc[2][Mainloop::kTokens / 2] = {};
    if (tile.k_tiles == 0 || !uniform(Mainloop::has_work(args, tile, group))) {
      stages.pass_over(tile.k_tiles);
    } else if constexpr (requires { mainloop.multiply(acc, stages, args, tile, 0); }) {
      mainloop.multiply(acc, stages, args, tile, group);
    } else {
      // The number of tokens is wgmma's N.
      with_constant<Mainloop::kUnit, Mainloop::kTokens, Mainloop::kUnit>(tile.tokens, [&](auto tokens) VERGLAS_INLINED {
        mainloop.template multiply<decltype(tokens)::value>(acc, stages, args, tile, group);
      });
    }
    mainloop.drain(stages, args);
    // The tile is read from the queue again here, so that it holds no registers during the mainloop.
    tile = shared.tiles.pop();
    shared.output.finish(mainloop, acc, args, tile, warp_index(), probs);
  }
  mainloop.drain(stages, args);
  // TMA stores may still be reading shared memory.
  tma_wait_read<0>();
}

template <class Mainloop>
__device__ __forceinline__ void produce(Shared<Mainloop>& shared, const Arguments& args) {
  StageIterator<Mainloop> stages(shared, args);
  shared.tiles.template lead<Mainloop>(args, [&](const WorkTile& tile) {
    if (tile.k_tiles == 0) return;
    const Loader loader(args, tile);
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, stages.advance()) {
      stages.wait_until_empty();
      if (elect_one()) {
        stages.full().arrive_expecting(2 * Mainloop::kHalfBytes +
                                       (args.tokens ? 0 : tokens_in_boxes(tile) * Mainloop::kTokenBytes));
        Mainloop::load(loader, k_tile, stages.stage(), stages.full());
      }
      __syncwarp();
    }
  });
}

/// How many helper warps arrive at each k-tile's full barrier: all for a gather or for vectors of scales, one for other
/// scales, or else none.
template <class Mainloop>
__device__ int helpers_each(const Arguments& args) {
  return args.tokens || args.has_scale_vectors ? kHelpers : std::is_empty_v<typename Mainloop::Extra> ? 0 : 1;
}

/// The helper warps load what TMA cannot: gathered rows, and a k-tile's weight scales, which are too few bytes per row.
/// All of them share each gather and the vectors of scales, and they take turns at other scales.
template <class Mainloop, class Scales = typename Mainloop::Scales, bool SharesScales = false>
__device__ __forceinline__ void help(Shared<Mainloop>& shared, const Arguments& args, int helper) {
  if constexpr (!SharesScales && requires { typename Mainloop::ScaleVectors; }) {
    if (args.has_scale_vectors) return help<Mainloop, typename Mainloop::ScaleVectors, true>(shared, args, helper);
  }
  StageIterator<Mainloop> stages(shared, args);
  int turn = helper;
#pragma unroll 1
  while (shared.tiles.peek() != nullptr) {
    const WorkTile tile = shared.tiles.pop();
    if (tile.k_tiles == 0) continue;
    Scales scales(args, tile);
    typename Mainloop::template Gather<Mainloop::kTokens> gather(args, helper);
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, stages.advance()) {
      const bool is_turn = SharesScales || --turn < 0;
      if (is_turn) turn = kHelpers - 1;
      if (!is_turn && !args.tokens) continue;
      if (args.tokens) gather.find(args, tile, k_tile);
      if (is_turn) scales.read(args, tile, k_tile);
      stages.wait_until_empty();
      if (args.tokens) {
        gather.copy(args, tile, k_tile, stages.stage().x);
        cp_async_mbarrier_arrive(stages.full());
      }
      if (is_turn) scales.publish(stages.extra(), args, tile, k_tile);
      stages.full().arrive_as_warp();
    }
  }
}

template <class Mainloop>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Mainloop>*>(memory);
  const int warp = warp_index();
  const bool has_helpers = helpers_each<Mainloop>(args) > 0;
  if (threadIdx.x < Mainloop::kStages) {
    shared.pipeline.full.at_stage(threadIdx.x).init(1 + helpers_each<Mainloop>(args));
    shared.pipeline.empty.at_stage(threadIdx.x).init(args.cluster * kConsumers / 32);
    if (threadIdx.x == 0) shared.tiles.init(kConsumers + (has_helpers ? 32 * kHelpers : 0));
    fence_barrier_init();
  }
  sync_cluster();
  // A kernel that only arranges scales lets this one start once all other operands are final.
  if (!Mainloop::kFollowsScaleKernel || warp > kConsumers / 32) gpu::await_previous_kernel();
  if (warp < kConsumers / 32) {
    // Each of the three warpgroups starts with 168 registers a thread.
    setmaxnreg_inc<(3 * 168 - Mainloop::kHelperRegisters) / 2>();
    consume(shared, args);
    // No block may leave while another can still arrive at its barriers.
    sync_cluster();
  } else {
    setmaxnreg_dec<Mainloop::kHelperRegisters>();
    if (warp == kConsumers / 32) {
      produce(shared, args);
    } else if (has_helpers) {
      help(shared, args, warp % 4 - 1);
    }
    sync_cluster();
  }
}

template <class Mainloop>
Variant variant_of(std::string_view name) {
  static_assert(sizeof(Shared<Mainloop>) <= 227 * 1024);
  const auto launch = [](Arguments& args, int processors, const Call& call) {
    const int64_t blocks = std::min<int64_t>(processors / args.cluster, args.schedule.most_tiles()) * args.cluster;
    const gpu::DeviceGuard guard(call.device());
    Mainloop::make_maps(args);
    gpu::launch(multiply_tiles<Mainloop>, {dim3(blocks), kThreads, sizeof(Shared<Mainloop>), args.cluster, true}, call,
                args);
  };
  return {name, {Mainloop::kTokens, Mainloop::kUnit}, launch};
}

}  // namespace verglas::hopper::gemm
