// The mixed-input GEMM kernel, for few tokens of each expert: x has 16 bits, and the weights are dequantised in
// registers. A and B are swapped: the weights are wgmma's A, and up to 64 tokens of one expert are its N. So a row of
// the weights gives a column of y. The kernel is persistent and warp-specialised:
//
//   producer      one warp loads the weights by TMA, and the factors that the epilogue applies to each token
//   token warps   gather the rows of x by cp.async, and permute them along K (see weights.cuh)
//   consumers     two or four warpgroups dequantise and multiply, and store their results
//
// It runs either a grouped GEMM alone, or one of the two passes of a whole MoE layer. The up pass is the first GEMM
// with its activation, and the down pass is the second with the weighted sum. Both sort the router's top-k choices
// themselves.
//
// An H200's memory delivers about 18 bytes a clock to each SM. At four bits that leaves 31 issue slots to dequantise
// eight weights in each lane of a warp, which takes 15 to 17. So each scheduler needs four consumer warps, with little
// else to do. A GEMM alone has all 16 in one block, which shares its tokens among 256 rows of the weights. A layer's
// passes have blocks of half that size, so that the down pass can load its first weights while the up pass still runs.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/matmul/mixed_input/weighted_sum.cuh"
#include "engines/hopper/matmul/mixed_input/weights.cuh"

namespace verglas::hopper::mixed_input {

template <Unpacking U>
__device__ __forceinline__ void produce(const Params& a, Shared& shared, WorkTiles tiles, int row_tiles) {
  const Partition& p = a.partition;
  Step at;
#pragma unroll 1
  for (uint32_t n = 0; tiles.row < row_tiles; tiles.advance(p), ++n) {
    const RowTile tile = row_tile(a, shared, tiles.row);
    const WeightLoader weights(a, tile.expert, tiles.column);
#pragma unroll 1
    for (int step = 0; step < p.steps; ++step, at.advance(p)) {
      shared.pipeline.producer_acquire(at);
      Barrier& full = shared.pipeline.full[at];
      if (elect_one()) {
        weights.load(a, step, reinterpret_cast<std::byte*>(&shared + 1) + at.index * p.stage_bytes, full);
        if (U != Unpacking::none && step == 0) weights.prefetch_scales(a, tile.expert);
      }
      __syncwarp();
      if (step == p.steps - 1) find_factors(a, shared, tile, shared.factors_of(p, n));
      full.arrive_as_warp();
    }
  }
}

/// The token warps' mainloop. It permutes one step's tokens while the next step's copies are in flight. In a GEMM alone
/// the warps divide each step's tokens among them. A layer has too few tokens for that, so its warps take turns at
/// steps.
template <class Tokens>
__device__ __forceinline__ void load_tokens(const Params& a, Shared& shared, WorkTiles tiles, int row_tiles, int warp) {
  const Partition& p = a.partition;
  const int turns = a.pass == Pass::alone ? 1 : p.token_warps;
  Tokens tokens(a, a.pass == Pass::alone ? warp : 0);
  Step at;
  int last_index = 0, last_rows = 0, step = 0, rows = 0, turn = a.pass == Pass::alone ? 0 : warp;
  bool has_step = true, must_wait = a.pass == Pass::down;
#pragma unroll 1
  while (has_step) {
    has_step = tiles.row < row_tiles;
    if (has_step && step == 0) {
      const RowTile tile = row_tile(a, shared, tiles.row);
      tokens.start(a, shared, tile);
      rows = uniform(tile.rows);
    }
    if (must_wait) gpu::await_previous_kernel();
    const bool is_own = has_step && turn == 0;
    if (is_own) {
      shared.pipeline.producer_acquire(at);
      tokens.request(a, shared.stage_address(p, at.index), step, rows);
    }
    gpu::cp_async_commit();
    if (last_rows > 0) {
      gpu::cp_async_wait<1>();
      tokens.permute(a, shared.stage_address(p, last_index), last_rows);
      shared.pipeline.full.at_stage(last_index).arrive_as_warp();
    }
    last_index = at.index, last_rows = is_own ? rows : 0, must_wait = false;
    turn = (turn == 0 ? turns : turn) - 1;
    at.advance(p);
    if (++step == p.steps) step = 0, tiles.advance(p);
  }
}

template <Unpacking U, class T>
class Consumer {
  using Scales = ScaleStream<U, T>;
  using Weights = Dequantizer<U, T>;
  using Tokens = TokenLayout<Scales::kLaneK / 8>;

 public:
  __device__ Consumer(const Params& a, Shared& shared, int warp) : a_(a), shared_(shared), place_(a, warp) {
    const int row = place_.split * a.partition.tile_rows + first_row(a, place_.column);
    unrolled<2>([&](int i) { row_offsets_[i] = swizzled(row + i * a.pairs.staged_distance, threadIdx.x % 4 * 2); });
    gpu::make_opaque(row_offsets_[0], row_offsets_[1]);
  }

  __device__ __forceinline__ void run(WorkTiles tiles, int row_tiles) {
    const Partition& p = a_.partition;
    if (tiles.row >= row_tiles) return;
    RowTile tile = row_tile(a_, shared_, tiles.row);
    scales_.start(a_, place_, tile.expert, tiles.column);
    scales_.request(a_);
#pragma unroll 1
    for (uint32_t n = 0; tiles.row < row_tiles; ++n) {
      const int rows = uniform(tile.rows), expert = tile.expert, column_tile = tiles.column;
      tiles.advance(p);
      tile = row_tile(a_, shared_, min(tiles.row, row_tiles - 1));
      // `tile` and `tiles` are now those of the next work tile, whose scales the last step prefetches.
      Accumulators acc = {};
      const auto multiply_as = [&]<int N>() VERGLAS_INLINED {
        multiply(reinterpret_cast<float (&)[N / 2]>(acc), tile.expert, tiles.column);
      };
      if (U == Unpacking::none || rows <= 16) {
        multiply_as.template operator()<16>();
      } else if (rows <= 48) {
        multiply_as.template operator()<48>();
      } else {
        multiply_as.template operator()<64>();
      }
      if (p.split_shift != 0) add_splits(shared_, acc, place_.split);
      if (place_.split == 0) finish(acc, Output(a_, place_, expert, column_tile), shared_.factors_of(p, n), rows);
    }
  }

 private:
  // The last step requests the first scales of the next work tile.
  template <int Count>
  __device__ __forceinline__ void multiply(float (&acc)[Count], int next_expert, int next_column_tile) {
    const Partition& p = a_.partition;
#pragma unroll 1
    for (int left = p.steps; left > 0; --left, at_.advance(p)) {
      Weights weights(a_, scales_);
      if (left == 1) scales_.start(a_, place_, next_expert, next_column_tile);
      scales_.request(a_);
      shared_.pipeline.consumer_wait(at_);
      weights.with_bias_apart([&](auto is_apart) VERGLAS_INLINED {
        multiply_k_tile<is_apart>(acc, weights, shared_.stage_address(p, at_.index));
      });
      shared_.pipeline.empty[at_].arrive_as_warp();
    }
  }

  // A batch is four MMAs. Where registers allow, it is dequantised during the MMAs of the batch before. `IsBiasApart`
  // is about E2M1's exponent bias (see `Unpack::kBias`), and not the GEMM's.
  template <bool IsBiasApart, int Count>
  __device__ __forceinline__ void multiply_k_tile(float (&acc)[Count], Weights& weights, uint32_t stage) const {
    constexpr bool kOverlaps = Count <= 8 && !IsBiasApart;
    const auto tokens = Tokens::operand(a_.partition, stage, place_.split);
    uint32_t fragments[2][4][4];
    unrolled<Weights::kBatches>([&](int batch) VERGLAS_INLINED {
      auto& own = fragments[kOverlaps ? batch % 2 : 0];
      if (!kOverlaps && batch > 0) wgmma_wait<0>(acc);
      weights.template expand<IsBiasApart>(batch, stage, row_offsets_, own);
      fence_operand(own);
      if (kOverlaps && batch > 0) wgmma_wait<0>(acc);
      wgmma_fence(acc);
      unrolled<4>([&](int j) {
        const int vec = 2 * (j * Weights::kBatches + batch);
        wgmma<T>(acc, own[j], tokens.plus_bytes(vec / 8 * Tokens::kSegmentBytes + vec % 8 * 16));
      });
      wgmma_commit();
    });
    wgmma_wait<0>(acc);
  }

  __device__ __forceinline__ void finish(const Accumulators& acc, const Output& output, const TokenFactors* factors,
                                         int rows) const {
#pragma unroll 1
    for (int first = 0; first < rows; first += 8) {
      Run<4> x;
      with_constant<0, kMostTokens - 8, 8>(first, [&](auto n) { unrolled<4>([&](int i) { x[i] = acc[n / 2 + i]; }); });
      output.finish(a_, x, factors + first, rows - first);
    }
  }

  const Params& a_;
  Shared& shared_;
  LanePlace place_;
  int row_offsets_[2];
  Scales scales_;
  Step at_;
};

/// Brings the parameters into the constant cache while the previous kernel still runs.
__device__ __forceinline__ void prefetch_params(const Params& a, Shared& shared, int warp) {
  constexpr int kLineWords = 16, kLeastWarps = 10, kLines = sizeof(Params) / 4 / kLineWords;
  uint32_t words = 0;
  unrolled<gpu::ceil_div(kLines, kLeastWarps)>([&](int i) {
    words |= reinterpret_cast<const uint32_t*>(&a)[min(warp + i * kLeastWarps, kLines - 1) * kLineWords];
  });
  if (threadIdx.x % 32 == 0) shared.discarded[warp] = words;
}

/// With E4M3 weights a layer may quantise its tokens, which takes three token warps. The launch bounds then leave
/// registers for two such blocks on an SM.
template <Unpacking U, class T>
__global__ void __launch_bounds__(U == Unpacking::e4m3 ? 768 : kMostThreads, 1)
    multiply_mixed(const __grid_constant__ Params a) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  Routing& routing = shared.layer.routing;
  const Partition& p = a.partition;
  const WorkTiles first = WorkTiles::at(p, blockIdx.x);
  const int warp = warp_index();
  if (threadIdx.x < kMostStages) {
    // The producer arrives twice, for TMA and for the factors, and then each token warp that works on the step.
    shared.pipeline.full.at_stage(threadIdx.x).init(2 + (a.pass == Pass::alone ? p.token_warps : 1));
    shared.pipeline.empty.at_stage(threadIdx.x).init(p.consumer_warps);
    fence_barrier_init();
    prefetch_tensor_map(a.w_map);
  }
  routing.clear();
  if (threadIdx.x == 0) shared.layer.complete_count = 0;
  prefetch_params(a, shared, warp);
  __syncthreads();
  // The down pass cannot start before the up pass has passed this wait, so the choices and the weights are final by
  // then. Its own wait for the up pass comes later, before it loads its tokens.
  if (a.pass != Pass::down) gpu::await_previous_kernel();
  if (a.pass != Pass::alone) routing.sort(a.layer);
  const int row_tiles = uniform(a.pass == Pass::alone ? a.table.counts->live : routing.tile_count());
  if (warp < p.consumer_warps) {
    Consumer<U, T>(a, shared, warp).run(first, row_tiles);
  } else if (warp == p.consumer_warps) {
    produce<U>(a, shared, first, row_tiles);
  } else {
    with_constant<1, 2, 1>(1 << p.split_shift, [&](auto splits) VERGLAS_INLINED {
      using Tokens = TokenLoader<T, ScaleStream<U, T>::kLaneK / 8, splits>;
      load_tokens<Tokens>(a, shared, first, row_tiles, warp - p.consumer_warps - 1);
    });
  }
  if (a.pass == Pass::alone) return clear_rows_past_the_offsets(a);
  if (a.pass == Pass::up) return clear_arrivals(a.layer);
  gpu::await_previous_kernel();
  clear_tokens_without_experts(a.layer, routing);
  sum_complete_tokens<T>(a, shared, row_tiles);
}

template <class T>
KernelFunction kernel_for(Unpacking unpacking) {
  using enum Unpacking;
  constexpr std::array<KernelFunction, 6> kKernels{multiply_mixed<none, T>, multiply_mixed<nvfp4, T>,
                                                   multiply_mixed<e2m1, T>, multiply_mixed<int4, T>,
                                                   multiply_mixed<e4m3, T>, multiply_mixed<e5m2, T>};
  return kKernels.at(static_cast<size_t>(unpacking));
}

}  // namespace verglas::hopper::mixed_input
