// The mixed-input GEMM kernel, for few tokens of each expert: x has 16 bits, and the weights are dequantised in
// registers. A and B are swapped: the weights are wgmma's A, and up to 64 tokens of one expert are its N. So a row of
// the weights gives a column of y. The kernel is persistent and warp-specialised:
//
//   producer      one warp loads the weights by TMA, and the factors that the epilogue applies to each token
//   token warps   gather the rows of x by cp.async, and permute them along K (see lane_weights.cuh)
//   consumers     four warpgroups dequantise and multiply, and store their results
//
// An H200's memory delivers about 18 bytes a clock to each SM. At four bits that leaves 31 issue slots to dequantise
// eight weights in each lane of a warp, which takes 15 to 17. So each scheduler needs four consumer warps, with little
// else to do. The 16 of them share their tokens among 256 rows of the weights.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/matmul/mixed_input/output.cuh"
#include "engines/hopper/matmul/mixed_input/weights.cuh"

namespace verglas::hopper::mixed_input {

__device__ __forceinline__ void produce(const Params& a, Shared& shared, WorkTiles tiles, int row_tiles) {
  const Partition& p = a.partition;
  Step at;
#pragma unroll 1
  for (uint32_t n = 0; tiles.row < row_tiles; tiles.advance(p), ++n) {
    const RowTile tile = a.table.tiles[tiles.row];
    const WeightLoader weights(a, tile.expert, tiles.column);
#pragma unroll 1
    for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, at.advance(p)) {
      shared.pipeline.producer_acquire(at);
      Barrier& full = shared.pipeline.full[at];
      if (elect_one()) {
        weights.load(a, k_tile, reinterpret_cast<std::byte*>(&shared + 1) + at.index * p.stage_bytes, full);
        if (k_tile == 0) weights.prefetch_scales(a, tile.expert);
      }
      __syncwarp();
      if (k_tile == p.k_tiles - 1) find_factors(a, tile, shared.factors_of(n));
      full.arrive_as_warp();
    }
  }
}

/// The token warps' mainloop. It permutes one k-tile's tokens while the next one's copies are in flight.
template <int Eights>
__device__ __forceinline__ void load_tokens(const Params& a, Shared& shared, WorkTiles tiles, int row_tiles, int warp) {
  const Partition& p = a.partition;
  TokenLoader<Eights> tokens(warp);
  Step at;
  int last_index = 0, last_rows = 0, k_tile = 0, rows = 0;
  bool has_next = true;
#pragma unroll 1
  while (has_next) {
    has_next = tiles.row < row_tiles;
    if (has_next && k_tile == 0) {
      const RowTile tile = a.table.tiles[tiles.row];
      tokens.start(a, tile);
      rows = uniform(tile.rows);
    }
    if (has_next) {
      shared.pipeline.producer_acquire(at);
      tokens.request(a, shared.stage_address(p, at.index), k_tile, rows);
    }
    gpu::cp_async_commit();
    if (last_rows > 0) {
      gpu::cp_async_wait<1>();
      tokens.permute(shared.stage_address(p, last_index), last_rows);
      shared.pipeline.full.at_stage(last_index).arrive_as_warp();
    }
    last_index = at.index, last_rows = rows;
    at.advance(p);
    if (++k_tile == p.k_tiles) k_tile = 0, tiles.advance(p);
  }
}

template <Unpacking U, class T>
class Consumer {
  using Weights = gemm::Dequantizer<U, T>;
  using Tokens = TokenLayout<Weights::kEights>;

 public:
  __device__ Consumer(const Params& a, Shared& shared, int warp) : a_(a), shared_(shared), place_(a, warp) {
    const int row = first_row(a, place_.column);
    unrolled<2>([&](int i) { row_offsets_[i] = swizzled(row + i * a.pairs.staged_distance, threadIdx.x % 4 * 2); });
    gpu::make_opaque(row_offsets_[0], row_offsets_[1]);
  }

  __device__ __forceinline__ void run(WorkTiles tiles, int row_tiles) {
    if (tiles.row >= row_tiles) return;
    RowTile tile = a_.table.tiles[tiles.row];
    start_scales(tile.expert, tiles.column);
    scales_.request(a_.w, a_.scale_steps, 1);
#pragma unroll 1
    for (uint32_t n = 0; tiles.row < row_tiles; ++n) {
      const int rows = uniform(tile.rows), expert = tile.expert, column_tile = tiles.column;
      tiles.advance(a_.partition);
      tile = a_.table.tiles[min(tiles.row, row_tiles - 1)];
      // `tile` and `tiles` are now those of the next work tile, whose scales the last k-tile prefetches.
      Accumulators acc = {};
      const auto multiply_as = [&]<int N>() VERGLAS_INLINED {
        multiply(reinterpret_cast<float (&)[N / 2]>(acc), tile.expert, tiles.column);
      };
      if (rows <= 16) {
        multiply_as.template operator()<16>();
      } else if (rows <= 32) {
        multiply_as.template operator()<32>();
      } else if (rows <= 48) {
        multiply_as.template operator()<48>();
      } else {
        multiply_as.template operator()<64>();
      }
      finish(acc, Output(a_, place_, expert, column_tile), shared_.factors_of(n), rows);
    }
  }

 private:
  __device__ __forceinline__ void start_scales(int expert, int column_tile) {
    scales_.start(a_.w, a_.scale_steps, expert, place_.weight_row(a_, column_tile), a_.pairs.distance, 0);
  }

  template <int Count>
  __device__ __forceinline__ void multiply(float (&acc)[Count], int next_expert, int next_column_tile) {
    const Partition& p = a_.partition;
#pragma unroll 1
    for (int left = p.k_tiles; left > 0; --left, at_.advance(p)) {
      Weights weights(a_.w, a_.scale_steps, scales_);
      if (left == 1) start_scales(next_expert, next_column_tile);
      scales_.request(a_.w, a_.scale_steps, 1);
      shared_.pipeline.consumer_wait(at_);
      weights.with_bias_apart([&](auto is_apart) VERGLAS_INLINED {
        multiply_k_tile<is_apart>(acc, weights, shared_.stage_address(p, at_.index));
      });
      shared_.pipeline.empty[at_].arrive_as_warp();
    }
  }

  // A batch is 16 weights of each row, and four MMAs: the j-th takes pair j of each eight. Where registers allow, it is
  // dequantised during the MMAs of the batch before. `IsBiasApart` is about E2M1's exponent bias, and not the GEMM's.
  template <bool IsBiasApart, int Count>
  __device__ __forceinline__ void multiply_k_tile(float (&acc)[Count], Weights& weights, uint32_t stage) const {
    constexpr bool kOverlaps = Count <= 8 && !IsBiasApart;
    constexpr int kBatches = Weights::kEights / 2;
    const auto tokens = Tokens::operand(stage);
    uint32_t fragments[2][4][4];
    unrolled<kBatches>([&](int batch) VERGLAS_INLINED {
      auto& own = fragments[kOverlaps ? batch % 2 : 0];
      if (!kOverlaps && batch > 0) wgmma_wait<0>(acc);
      if (2 * batch % kBatches == 0) weights.load(2 * batch / kBatches, stage, row_offsets_);
      unrolled<16>(
          [&](int n) { own[n / 4][n % 4] = weights.template pair<IsBiasApart>(n % 2, 2 * batch + n / 2 % 2, n / 4); });
      fence_operand(own);
      if (kOverlaps && batch > 0) wgmma_wait<0>(acc);
      wgmma_fence(acc);
      unrolled<4>([&](int j) {
        const int vec = 2 * (j * kBatches + batch);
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
  gemm::ScaleStream<U, T> scales_;
  Step at_;
};

template <Unpacking U, class T>
__global__ void __launch_bounds__(kThreads, 1) multiply_mixed(const __grid_constant__ Params a) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const WorkTiles first = WorkTiles::at(a.partition, blockIdx.x);
  const int warp = warp_index();
  if (threadIdx.x < kMostStages) {
    // The producer arrives twice, for TMA and for the factors, and then each token warp.
    shared.pipeline.full.at_stage(threadIdx.x).init(2 + kTokenWarps);
    shared.pipeline.empty.at_stage(threadIdx.x).init(kConsumerWarps);
    fence_barrier_init();
    prefetch_tensor_map(a.w_map);
  }
  __syncthreads();
  gpu::await_previous_kernel();
  const int row_tiles = uniform(a.table.counts->live);
  if (warp < kConsumerWarps) {
    Consumer<U, T>(a, shared, warp).run(first, row_tiles);
  } else if (warp == kConsumerWarps) {
    produce(a, shared, first, row_tiles);
  } else {
    load_tokens<gemm::Dequantizer<U, T>::kEights>(a, shared, first, row_tiles, warp - kConsumerWarps - 1);
  }
  clear_rows_past_the_offsets(a);
}

template <class T>
KernelFunction kernel_for(Unpacking unpacking) {
  using enum Unpacking;
  constexpr std::array<KernelFunction, 5> kKernels{multiply_mixed<nvfp4, T>, multiply_mixed<e2m1, T>,
                                                   multiply_mixed<int4, T>, multiply_mixed<e4m3, T>,
                                                   multiply_mixed<e5m2, T>};
  return kKernels.at(static_cast<size_t>(unpacking) - static_cast<size_t>(nvfp4));
}

}  // namespace verglas::hopper::mixed_input
