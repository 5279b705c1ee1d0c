// Each block of both passes sorts the choices by expert for itself. That takes less time than one more kernel would.
#pragma once

#include "device/block_scan.cuh"
#include "engines/hopper/moe/params.cuh"
#include "engines/hopper/ptx/barrier.cuh"

namespace verglas::hopper::few_tokens {

/// The memory that only the sort needs.
struct SortScratch {
  /// The first threads each count four experts.
  static constexpr int kCounters = kMaxExperts / 4;

  alignas(16) uint32_t next_rows[kMaxExperts];
  int16_t unordered[kMostChoices];
  /// The first eight add up to the rows, in their low halves, and to the row tiles.
  uint32_t totals[32];

  /// The whole block calls this, and then passes a barrier before it sorts.
  __device__ void clear() {
    if (threadIdx.x < kCounters) reinterpret_cast<uint4*>(next_rows)[threadIdx.x] = {};
  }
};

/// The choices in sorted order, and the row tiles into which that order is divided.
class Routing {
 public:
  static constexpr int kNone = gpu::Indices<2>::kNone;

  struct Tile {
    int begin, rows, expert;
  };

  /// The whole block calls this. A row tile has up to 2^`shift` choices. Returns the number of row tiles.
  __device__ __forceinline__ int sort(const Layer& layer, int shift, SortScratch& scratch) {
    const uint32_t count = layer.tokens * layer.top_k, lane = threadIdx.x % 32;
    count <= 32 ? sort_in_one_warp(layer, count, shift, scratch) : sort_by_counting(layer, count, shift, scratch);
    __syncthreads();
    return __reduce_add_sync(gpu::kAllLanes, lane < SortScratch::kCounters / 32 ? scratch.totals[lane] : 0) >> 16;
  }

  __device__ Tile tile(int index) const {
    const int tile = tiles_[index];
    return {tile >> 8 & 0xFFF, tile & 0xFF, tile >> 20};
  }
  /// The choice at a position in the sorted order.
  __device__ int choice(int row) const { return choices_[row]; }
  __device__ int expert(int choice) const { return experts_[choice]; }

  __device__ int experts_of(int token, int top_k) const {
    int count = 0;
#pragma unroll 4
    for (int j = 0; j < top_k; ++j) count += expert(token * top_k + j) != kNone;
    return count;
  }

 private:
  __device__ static uint32_t packed_tile(uint32_t expert, uint32_t first, uint32_t rows) {
    return expert << 20 | first << 8 | rows;
  }

  // The lanes of a row tile are peers, and the first is their leader. Tiles are in the order of their leaders.
  __device__ __forceinline__ void sort_in_one_warp(const Layer& layer, uint32_t count, int shift,
                                                   SortScratch& scratch) {
    if (warp_index() != 0) return;
    const uint32_t lane = threadIdx.x, before = (1U << lane) - 1;
    const int expert = experts_[lane] = lane < count ? layer.expert_of(lane) : kNone;
    const uint32_t rank = __popc(__match_any_sync(gpu::kAllLanes, expert) & before);
    const uint32_t peers = __match_any_sync(gpu::kAllLanes, 32 * expert + (rank >> shift));
    const bool is_leader = expert != kNone && (peers & before) == 0;
    const uint32_t leaders = __ballot_sync(gpu::kAllLanes, is_leader), before_leader = (peers - 1) & ~peers;
    const uint32_t rows = is_leader ? __popc(peers) : 0;
    uint32_t first = 0;
    unrolled<4>(
        [&](int bit) { first += __popc(__ballot_sync(gpu::kAllLanes, rows >> bit & 1) & before_leader) << bit; });
    scratch.totals[lane] = lane == 0 ? __popc(leaders) << 16 : 0;
    if (expert != kNone) choices_[first + __popc(peers & before)] = lane;
    if (is_leader) tiles_[__popc(leaders & before)] = packed_tile(expert, first, rows);
  }

  __device__ __forceinline__ void sort_by_counting(const Layer& layer, uint32_t count, int shift,
                                                   SortScratch& scratch) {
    for_each_choice(count, [&](uint32_t choice) {
      const int expert = experts_[choice] = layer.expert_of(choice);
      if (expert != kNone) atomicAdd(&scratch.next_rows[expert], 1);
    });
    __syncthreads();
    const bool has_long_expert = __syncthreads_or(list_tiles(shift, scratch));
    int16_t* order = has_long_expert ? scratch.unordered : choices_;
    for_each_choice(count, [&](uint32_t choice) {
      if (experts_[choice] != kNone) order[atomicAdd(&scratch.next_rows[experts_[choice]], 1)] = choice;
    });
    if (!has_long_expert) return;
    __syncthreads();
    for_each_choice(count, [&](int choice) { place_in_order(choice, scratch); });
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_choice(uint32_t count, Visit visit) {
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += kThreads) {
      if (first + threadIdx.x < count) visit(first + threadIdx.x);
    }
  }

  // Turns each expert's count into its first row. Returns whether one of this warp's experts has several tiles.
  __device__ __forceinline__ bool list_tiles(int shift, SortScratch& scratch) {
    const uint4 vector =
        threadIdx.x < SortScratch::kCounters ? reinterpret_cast<const uint4*>(scratch.next_rows)[threadIdx.x] : uint4{};
    const uint32_t counts[4] = {vector.x, vector.y, vector.z, vector.w}, most = 1U << shift;
    const auto size = [&](uint32_t count) { return count + ((count + most - 1) >> shift << 16); };
    const uint32_t own = size(counts[0]) + size(counts[1]) + size(counts[2]) + size(counts[3]);
    const uint32_t through = gpu::block_scan(own, scratch.totals, [](uint32_t a, uint32_t b) { return a + b; });
    const uint32_t longest =
        __reduce_max_sync(gpu::kAllLanes, max(max(counts[0], counts[1]), max(counts[2], counts[3])));
#pragma unroll 1
    for (uint32_t first = 0; first < longest; first += most) {
      uint32_t before = through - own;
      unrolled<4>([&](int i) {
        const uint32_t expert = 4 * threadIdx.x + i, row = before & 0xFFFF;
        if (first < counts[i]) {
          scratch.next_rows[expert] = row;
          tiles_[(before >> 16) + (first >> shift)] = packed_tile(expert, row + first, min(counts[i] - first, most));
        }
        before += size(counts[i]);
      });
    }
    return longest > most;
  }

  // The atomics leave an expert's choices in any order, but all blocks must agree on which tile a choice is in.
  __device__ __forceinline__ void place_in_order(int choice, const SortScratch& scratch) {
    const int expert = experts_[choice];
    if (expert == kNone) return;
    int row = scratch.next_rows[expert] - 1;
#pragma unroll 1
    for (int other = row; other >= 0 && experts_[scratch.unordered[other]] == expert; --other)
      row -= scratch.unordered[other] > choice;
    choices_[row] = choice;
  }

  uint32_t tiles_[kMostChoices];
  int16_t experts_[kMostChoices], choices_[kMostChoices];
};

}  // namespace verglas::hopper::few_tokens
