// How a consumer warp stores its 16 value channels of each chunk's `SavedChunks`.
#pragma once

#include "engines/hopper/delta_rule/scan/row_scale.cuh"
#include "engines/hopper/delta_rule/scan/state.cuh"

namespace verglas::hopper::delta_rule {

/// One saver serves one segment. The stores are on the scan's serial path, so `advance` increments their indices
/// instead of recomputing them.
template <class Config>
class ChunkSaver {
 public:
  /// `tile` counts along V, and `warp` within the consumer.
  __device__ ChunkSaver(const KeyInputs& in, const SavedChunks& saved, const Segment& segment, int head, int tile,
                        int warp)
      : saved_(saved), warp_(warp), is_wanted_(!Config::kSummary && tile < saved.value_tiles) {
    if (!is_wanted_) return;
    const SequenceChunk first{segment.sequence, segment.chunk(Config::kReverse ? segment.chunks() - 1 : 0)};
    skips_state_ = uniform(!saved.has_first_state && segment.entry(Config::kReverse) < 0) != 0;
    state_ = uniform(saved.state_index(in.segments, first, head, tile));
    update_ = uniform(saved.update_index(in.segments, first, head, tile));
    updates_end_ = uniform(update_ + gpu::ceil_div<unsigned>(segment.end - segment.begin, ColumnGroup::kWidth));
    scales_ = uniform(saved.scales_index(in.segments.index_of(first.sequence, first.chunk), head, tile));
  }

  /// `state` has been divided by `scale`. It is the accumulators, or the same as rounded fragments.
  template <class State, class Scale>
  __device__ void store_state(const State& state, const Scale& scale) const {
    if (!is_wanted_) return;
    store_scale(scale, &ChunkScales::state);
    store(saved_.states + int64_t{state_} * saved_.key_groups, state,
          skips_state_ || saved_.states == nullptr ? 0 : saved_.key_groups);
  }

  template <class Scale>
  __device__ void store_update(const FragmentRow& u, const Scale& scale) const {
    if (!is_wanted_ || saved_.updates == nullptr) return;
    store_scale(scale, &ChunkScales::result);
    store(saved_.updates + update_, u, updates_end_ - update_);
  }

  template <class Scale>
  __device__ void store_d_z_scale(const Scale& scale) const {
    if (is_wanted_) store_scale(scale, &ChunkScales::result);
  }

  __device__ void advance() {
    const int stride = (Config::kReverse ? -1 : 1) * saved_.heads * saved_.value_tiles;
    state_ += stride, scales_ += stride, update_ += kChunk / ColumnGroup::kWidth;
    skips_state_ = false;
  }

 private:
  using T = typename Config::T;

  template <int Count>
  __device__ void store(ColumnGroup* groups, const float (&x)[Count], int used_groups) const {
#pragma unroll
    for (int i = 0; i < Count / 4; ++i)
      store(groups, i, pack_again<T>(x[4 * i], x[4 * i + 1]), pack_again<T>(x[4 * i + 2], x[4 * i + 3]), used_groups);
  }
  template <int Count>
  __device__ void store(ColumnGroup* groups, const Fragment (&x)[Count], int used_groups) const {
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) store(groups, i, x[i / 2][i % 2 * 2], x[i / 2][i % 2 * 2 + 1], used_groups);
  }

  // Streaming stores, so that L2 evicts these lines before those that the scan is about to load.
  __device__ void store(ColumnGroup* groups, int group, uint32_t upper, uint32_t lower, int used_groups) const {
    asm volatile(
        "{ .reg .pred p; setp.lt.s32 p, %3, %4; @p st.global.cs.u32 [%0], %1; @p st.global.cs.u32 [%0+128], %2; }" ::
            "l"(&groups[group].matrices[2 * warp_][lane_index()]),
        "r"(upper), "r"(lower), "r"(group), "r"(used_groups));
  }

  template <class Scale>
  __device__ void store_scale(const Scale& scale, uint8_t (ChunkScales::*which)[kChunk]) const {
    if constexpr (!std::is_same_v<Scale, NoScale>) {
      if (saved_.scales != nullptr) scale.store_exponents(saved_.scales[scales_].*which + warp_ * kFragmentSize);
    }
  }

  const SavedChunks& saved_;
  int warp_;
  // A scan that saves nothing has no tiles of V in `saved_`.
  bool is_wanted_, skips_state_ = false;
  int state_ = 0, scales_ = 0, update_ = 0, updates_end_ = 0;
};

}  // namespace verglas::hopper::delta_rule
