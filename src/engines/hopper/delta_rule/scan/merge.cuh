// Carries the state across the split points of a sequence, exactly.
//
// A segment maps its entering state S to M S + N, where N is its result from zero, and M its result from S = I with
// v = 0. So a scan over the widened state [0 | I] gives the summary [N | M] of every segment at once.
//
// Two kinds of split need no M. A sequence's first starts from its true state. And if a split's last chunks shrink
// every state to below float32's rounding, then N over those chunks alone is the state after it.
#pragma once

#include "engines/hopper/delta_rule/scan/ends.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// How much of one head of a split the summary scan needs.
struct LookBack {
  /// Those with which the scan would start.
  int skipped_chunks;
  bool needs_transition;
  /// Whether the summary is already there.
  bool is_done = false;
  /// What `launch_look_back_check` allows of the elements of M, if chunks are skipped.
  float log2_limit = 0;

  __device__ Segment part_of(Segment split, bool reverse) const {
    if (reverse) {
      split.end = min(split.end, split.begin + (split.chunks() - skipped_chunks) * kChunk);
    } else {
      split.begin += skipped_chunks * kChunk;
    }
    return split;
  }
};

/// float32 [split point, head, K, V + K], with K and V padded. Merging replaces each N by the state at that split
/// point.
struct Summaries {
  float* data;
  LookBack* look_backs;
  int heads, keys, values;

  __device__ LookBack& look_back(int split_point, int head) const { return look_backs[split_point * heads + head]; }
  __host__ __device__ int width() const { return values + keys; }
  __device__ float* at(int split_point, int head) const {
    return data + (int64_t{split_point} * heads + head) * keys * width();
  }
  __device__ StateMatrix matrix(int split_point, int head) const {
    return {at(split_point, head), DType::float32, keys, width(), width(), 1};
  }

  static Summaries allocate(WorkspaceAllocator& workspace, int split_points, int heads, int keys, int values) {
    return {workspace.allocate<float>(int64_t{split_points} * heads * keys * (values + keys)),
            workspace.allocate<LookBack>(int64_t{split_points} * heads), heads, keys, values};
  }
};

/// In reverse, the state is a gradient, and each split point has the summary of the segment after it.
struct Splits {
  Segments segments;
  int split_points;
  bool reverse;
  Summaries summaries;

  /// Whether the summary scan takes this chunk. All lanes of a warp call this together.
  __device__ bool summarise(Chunk chunk, int head) const {
    bool found = false;
    for (int point = lane_index(); point < split_points; point += 32) {
      const Segment whole = segments.at_split_points(reverse)[point];
      if (whole.sequence < 0 || whole.batch != chunk.batch) continue;
      const Segment part = summaries.look_back(point, head).part_of(whole, reverse);
      found = found || (part.begin <= chunk.begin && chunk.begin < part.end);
    }
    return __any_sync(gpu::kAllLanes, found) != 0;
  }
};

void launch_merge(const Splits& splits, const Call& call);

}  // namespace verglas::hopper::delta_rule
