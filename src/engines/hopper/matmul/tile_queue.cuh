// The tile scheduler's queue: which work tiles a block takes, and how its warps learn of them.
#pragma once

#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/ptx/cluster.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::gemm {

/// One block's share of a tile.
struct WorkTile : Tile {
  /// wgmma's N: the rows, in whole units.
  int tokens;
  int k_tiles;
};

/// The share of block `rank` of a cluster. The caller fills in `k_tiles`.
__device__ __forceinline__ WorkTile share_of(const Tile& whole, int cluster, int rank, int unit) {
  WorkTile tile{whole};
  const int share = gpu::ceil_div((tile.rows + cluster - 1) >> (cluster - 1), unit) * unit;
  tile.begin += rank * share;
  tile.rows = min(max(tile.rows - rank * share, 0), share);
  tile.tokens = uniform(gpu::ceil_div(max(tile.rows, 1), unit) * unit);
  return tile;
}

/// Finding a work tile takes divisions and global loads. The producer warp does that ahead of the others, and queues
/// the result.
class TileQueue {
 public:
  /// `followers` is the number of threads that pop each tile. Each arrives for itself, so that racecheck can follow the
  /// order of its reads.
  __device__ void init(int followers) {
    pipeline_.init(1, followers);
    sent_.init(1);
    received_.init(1);
    for (uint8_t& turn : turns_) turn = 0;
  }

  /// The producer warp's loop: finds this block's work tiles, queues them, and calls `run(tile)` for each. A cluster
  /// has 1 or 2 blocks, so `cluster - 1` serves both as a shift and as a mask.
  template <class Mainloop, class Body>
  __device__ __forceinline__ void lead(const Arguments& args, Body run) {
    const int shift = args.cluster - 1, rank = blockIdx.x & shift;
    const uint32_t row_tiles = args.schedule.row_tiles();
    int turn = 0;
    const auto find_next = [&]() VERGLAS_INLINED {
      const uint32_t index = turn == 0 ? blockIdx.x >> shift : next_index(args, turn - 1);
      WorkTile tile{{}, 0, kEnd};
      if (index < row_tiles * args.schedule.column_tiles()) {
        tile = share_of(args.schedule.at(index, row_tiles), args.cluster, rank, Mainloop::kUnit);
        tile.k_tiles =
            uniform(tile.has_mainloop ? gpu::ceil_div<uint32_t>(tile.k_end - tile.k_begin, Mainloop::kTileK) : 0);
      }
      pass_on(tile, turn++);
      return tile;
    };
    if constexpr (Mainloop::kLooksAhead) {
#pragma unroll 1
      for (WorkTile tile{}; tile.k_tiles != kEnd;) {
        const WorkTile next = tile.k_tiles <= kShortTile ? find_next() : WorkTile{};
        run(tile);
        tile = next;
      }
    } else {
#pragma unroll 1
      while (true) {
        const WorkTile tile = find_next();
        if (tile.k_tiles == kEnd) return;
        run(tile);
      }
    }
  }

  /// Waits for this warp's next work tile. Null after the last.
  __device__ __forceinline__ const WorkTile* peek() const {
    const uint32_t turn = uniform(turns_[own_warp()]);
    pipeline_.consumer_wait(turn);
    return uniform(tiles_[turn % kLength].k_tiles) == kEnd ? nullptr : &tiles_[turn % kLength];
  }

  /// Takes that work tile off the queue.
  __device__ __forceinline__ WorkTile pop() {
    const uint32_t turn = uniform(turns_[own_warp()]);
    const WorkTile tile = tiles_[turn % kLength];
    pipeline_.consumer_release(turn);
    __syncwarp();
    if (threadIdx.x % 32 == 0) turns_[own_warp()] = turn + 1;
    __syncwarp();
    return tile;
  }

 private:
  static constexpr int kLength = 4, kEnd = -1;
  // Claiming the next tile ahead of a longer one would unbalance the blocks.
  static constexpr int kShortTile = 8;

  // Recomputed at each use. Otherwise the compiler would keep the address of the warp's position in a register, and
  // spill it.
  __device__ static uint32_t own_warp() { return gpu::opaque_thread_index() / 32; }

  __device__ __forceinline__ void pass_on(const WorkTile& tile, uint32_t turn) {
    pipeline_.producer_acquire(turn);
    if (elect_one()) {
      tiles_[turn % kLength] = tile;
      pipeline_.producer_commit(turn);
    }
    __syncwarp();
  }

  // Dynamic scheduling: tiles differ in their work, so a cluster claims its next tile from an atomic counter when it is
  // ready for it. The cluster's first block claims, and tells the second.
  __device__ __forceinline__ uint32_t next_index(const Arguments& args, int turn) {
    const uint32_t clusters = gridDim.x >> (args.cluster - 1);
    const bool is_first_lane = threadIdx.x % 32 == 0;
    if ((blockIdx.x & (args.cluster - 1)) != 0) {
      if (is_first_lane) sent_.arrive_expecting(sizeof(message_));
      sent_.wait(turn);
      const uint32_t told = uniform(message_);
      arrive_at(address_in_block(&received_, 0), is_first_lane);
      return told;
    }
    const uint32_t claimed = clusters + uniform(is_first_lane ? args.schedule.claim() : 0);
    if (args.cluster == 1) return claimed;
    received_.wait(turn - 1);
    // No lane may still be waiting when the next phase ends.
    __syncwarp();
    if (is_first_lane) send_to_block(message_, claimed, sent_, 1);
    return claimed;
  }

  Pipeline<kLength> pipeline_;
  WorkTile tiles_[kLength];
  Barrier sent_, received_;
  uint32_t message_;
  // Each warp's position in the queue. If it were in a register the epilogue would spill it, and the reload would wait
  // behind all the epilogue's stores.
  uint8_t turns_[kThreads / 32];
  static_assert(256 % (2 * kLength) == 0, "a turn must wrap at an even phase");
};

}  // namespace verglas::hopper::gemm
