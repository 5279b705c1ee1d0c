// Each block of a layer's two kernels sorts the choices by expert for itself. That takes less time than one more kernel
// would.
#pragma once

#include "device/block_scan.cuh"
#include "engines/hopper/matmul/mixed_input/params.cuh"
#include "engines/hopper/ptx/barrier.cuh"

namespace verglas::hopper::mixed_input {

/// The loops of the sort are uniform in each warp, and so is the count of tiles. Otherwise the compiler uses no
/// uniform registers in the rest of the kernel, which makes the mainloop a fifth longer.
class Routing {
 public:
  static constexpr int kNone = gpu::Indices<2>::kNone;

  /// The whole block calls this, and then passes a barrier before it sorts.
  __device__ void clear() {
    if (threadIdx.x < kCounters) reinterpret_cast<uint4*>(next_rows_)[threadIdx.x] = {};
  }

  /// The whole block calls this.
  __device__ __forceinline__ void sort(const Layer& layer) {
    const uint32_t count = layer.tokens * layer.top_k;
    count <= 32 ? sort_in_one_warp(layer, count) : sort_by_counting(layer, count);
    __syncthreads();
  }

  /// The whole warp calls this.
  __device__ int tile_count() const {
    const int lane = threadIdx.x % 32;
    return __reduce_add_sync(gpu::kAllLanes, lane < kCounters / 32 ? totals_[lane] : 0) >> 16;
  }
  __device__ RowTile tile(int index) const {
    const int tile = tiles_[index];
    return {tile >> 8 & 0xFFF, tile & 0xFF, tile >> 20};
  }
  /// The choice at a position in the sorted order.
  __device__ int choice(int row) const { return choices_[row]; }
  __device__ bool has_expert(int choice) const { return experts_[choice] != kNone; }

  __device__ int experts_of(int token, int top_k) const {
    int count = 0;
#pragma unroll 4
    for (int j = 0; j < top_k; ++j) count += has_expert(token * top_k + j);
    return count;
  }

 private:
  // The first threads each count four experts.
  static constexpr int kCounters = kMaxExperts / 4;
  static constexpr uint32_t kMost = kMostLayerTokens;

  __device__ static uint32_t packed_tile(uint32_t expert, uint32_t first, uint32_t rows) {
    return expert << 20 | first << 8 | rows;
  }

  // Each tile has `kMost` places in the sorted order, whether it fills them or not.
  __device__ __forceinline__ void sort_in_one_warp(const Layer& layer, uint32_t count) {
    if (warp_index() != 0) return;
    const uint32_t lane = threadIdx.x, before = (1U << lane) - 1;
    const int expert = experts_[lane] = lane < count ? layer.expert_of(lane) : kNone;
    const uint32_t rank = __popc(__match_any_sync(gpu::kAllLanes, expert) & before);
    const uint32_t peers = __match_any_sync(gpu::kAllLanes, 32 * expert + rank / kMost);
    const uint32_t leaders = __ballot_sync(gpu::kAllLanes, expert != kNone && rank % kMost == 0);
    const uint32_t index = __popc(leaders & (peers - 1) & ~peers);
    totals_[lane] = lane == 0 ? __popc(leaders) << 16 : 0;
    if (expert == kNone) return;
    choices_[index * kMost + rank % kMost] = lane;
    if (rank % kMost == 0) tiles_[index] = packed_tile(expert, index * kMost, __popc(peers));
  }

  __device__ __forceinline__ void sort_by_counting(const Layer& layer, uint32_t count) {
    for_each_choice(count, [&](uint32_t choice) {
      const int expert = experts_[choice] = layer.expert_of(choice);
      if (expert != kNone) atomicAdd(&next_rows_[expert], 1);
    });
    __syncthreads();
    const bool has_long_expert = __syncthreads_or(list_tiles());
    for_each_choice(count, [&](uint32_t choice) {
      const int expert = experts_[choice];
      if (expert != kNone) (has_long_expert ? unordered_ : choices_)[atomicAdd(&next_rows_[expert], 1)] = choice;
    });
    if (!__any_sync(gpu::kAllLanes, has_long_expert)) return;
    __syncthreads();
    order_choices(count);
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_choice(uint32_t count, Visit visit) {
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += blockDim.x) {
      if (first + threadIdx.x < count) visit(first + threadIdx.x);
    }
  }

  // Turns each expert's count into its first row. Returns whether one of this warp's experts has several tiles.
  __device__ __forceinline__ bool list_tiles() {
    const uint4 vector = threadIdx.x < kCounters ? reinterpret_cast<const uint4*>(next_rows_)[threadIdx.x] : uint4{};
    const uint32_t counts[4] = {vector.x, vector.y, vector.z, vector.w};
    // Rows in the low half, and tiles in the high half.
    const auto size = [&](uint32_t count) { return count + (gpu::ceil_div(count, kMost) << 16); };
    const uint32_t own = size(counts[0]) + size(counts[1]) + size(counts[2]) + size(counts[3]);
    const uint32_t through = gpu::block_scan(own, totals_, [](uint32_t a, uint32_t b) { return a + b; });
    const uint32_t longest =
        __reduce_max_sync(gpu::kAllLanes, max(max(counts[0], counts[1]), max(counts[2], counts[3])));
#pragma unroll 1
    for (uint32_t first = 0; first < longest; first += kMost) {
      uint32_t before = through - own;
      unrolled<4>([&](int i) {
        const uint32_t expert = 4 * threadIdx.x + i, row = before & 0xFFFF;
        if (first < counts[i]) {
          next_rows_[expert] = row;
          tiles_[(before >> 16) + first / kMost] = packed_tile(expert, row + first, min(counts[i] - first, kMost));
        }
        before += size(counts[i]);
      });
    }
    return longest > kMost;
  }

  // The atomics leave an expert's choices in any order, but all blocks must agree on which tile a choice is in.
  __device__ __forceinline__ void order_choices(uint32_t count) {
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += blockDim.x) {
      const int choice = first + threadIdx.x, expert = choice < count ? experts_[choice] : kNone;
      int other = expert != kNone ? next_rows_[expert] : 0, row = other - 1;
#pragma unroll 1
      while (__any_sync(gpu::kAllLanes, other > 0)) {
        const int theirs = other > 0 ? unordered_[other - 1] : 0;
        const bool is_of_expert = other > 0 && experts_[theirs] == expert;
        row -= is_of_expert && theirs > choice;
        other = is_of_expert ? other - 1 : 0;
      }
      if (expert != kNone) choices_[row] = choice;
    }
  }

  alignas(16) uint32_t next_rows_[kMaxExperts];
  uint32_t tiles_[kMostChoices];
  int16_t experts_[kMostChoices], unordered_[kMostChoices], choices_[kMostChoices];
  // The first eight add up to the rows and the tiles.
  uint32_t totals_[32];
};

}  // namespace verglas::hopper::mixed_input
