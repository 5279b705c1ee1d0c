// What a scan saves for the gradient kernel, in the call's dtype. The forward scan saves the state that enters each
// chunk, and the chunk's U. The reverse scan saves the gradient of the state that leaves each chunk; its dZ waits in
// d_v.
#pragma once

#include "engines/hopper/delta_rule/head.cuh"
#include "engines/hopper/varlen/segments.cuh"
#include "ops/delta_rule/sizes.h"

namespace verglas::hopper::delta_rule {

/// In float16, the scale of each of 64 value channels of a chunk's saved state, and of its U or dZ. Each is the
/// exponent field of a float. See `RowScale`.
struct ChunkScales {
  uint8_t state[kChunk], result[kChunk];

  __device__ static float decode(uint32_t exponent) { return __uint_as_float(exponent << 23); }
};

/// A chunk with the sequence that it belongs to.
struct SequenceChunk {
  int sequence;
  Chunk chunk;
};

struct SavedChunks {
  /// The first word of `saved_states` when this engine has filled it. Change it whenever the layout changes.
  static constexpr uint32_t kMark = 0x56474C32;

  /// A scan writes those that are not null.
  uint32_t* mark = nullptr;
  ColumnGroup *states = nullptr, *updates = nullptr;
  ChunkScales* scales = nullptr;
  int heads = 0, value_tiles = 0;
  /// The column groups of one state, and of one head's U over all sequences.
  int key_groups = 0, token_groups = 0;
  bool reverse = false;
  /// Whether the scan starts each sequence from a given state. Otherwise that one is zero and is not saved.
  bool has_first_state = false;

  SavedChunks() = default;
  /// The states are allocated from `for_states`, and the rest from `memory`.
  SavedChunks(WorkspaceAllocator& memory, WorkspaceAllocator& for_states, const delta::Sizes& sizes,
              const Schedule& schedule, DType dtype, bool reverse, bool has_first_state)
      : heads(static_cast<int>(sizes.v_heads)),
        value_tiles(static_cast<int>(gpu::ceil_div(sizes.value_size, kChunk))),
        key_groups(2 * static_cast<int>(gpu::ceil_div(sizes.key_size, kFragmentSize))),
        token_groups(
            reverse ? 0 : gpu::chunk_count(schedule.packed, schedule.tokens, schedule.sequences, ColumnGroup::kWidth)),
        reverse(reverse),
        has_first_state(has_first_state) {
    const int64_t tiles = int64_t{heads} * value_tiles;
    mark = memory.allocate<uint32_t>(1);
    states = for_states.allocate<ColumnGroup>((schedule.chunk_count - (has_first_state ? 0 : schedule.sequences)) *
                                              tiles * key_groups);
    updates = memory.allocate<ColumnGroup>(tiles * token_groups);
    if (dtype == DType::float16) scales = memory.allocate<ChunkScales>(schedule.chunk_count * tiles);
  }

  __host__ __device__ explicit operator bool() const { return value_tiles > 0; }

  /// These count states, column groups of U, and scales. The next chunk's are `heads * value_tiles` further, or for U
  /// follow directly.
  __device__ int state_index(const Segments& segments, SequenceChunk at, int head, int tile) const {
    const int unsaved = has_first_state ? 0 : at.sequence + (reverse ? 0 : 1);
    return scales_index(segments.index_of(at.sequence, at.chunk) - unsaved, head, tile);
  }
  __device__ int update_index(const Segments& segments, SequenceChunk at, int head, int tile) const {
    const int first =
        gpu::chunk_index<unsigned>(static_cast<bool>(segments.cu_seqlens), at.chunk.begin, at.sequence,
                                   gpu::ceil_div<unsigned>(segments.tokens, ColumnGroup::kWidth), ColumnGroup::kWidth);
    return (head * value_tiles + tile) * token_groups + first;
  }
  __device__ int scales_index(int chunk_index, int head, int tile) const {
    return (chunk_index * heads + head) * value_tiles + tile;
  }

  /// Null for a state that is not saved. `is_first` says that the scan of the sequence starts with this chunk.
  __device__ ColumnGroup* state(const Segments& segments, SequenceChunk at, bool is_first, int head, int tile) const {
    return is_first && !has_first_state ? nullptr
                                        : states + int64_t{state_index(segments, at, head, tile)} * key_groups;
  }
  __device__ ChunkScales& scales_of(int chunk_index, int head, int tile) const {
    return scales[scales_index(chunk_index, head, tile)];
  }
};

}  // namespace verglas::hopper::delta_rule
