// Carries the state across the split points of a sequence, exactly.
//
// A segment maps its entering state S to M S + N, where N is its result from zero, and M its result from S = I with
// v = 0. So a scan over the widened state [0 | I] gives the summary [N | M] of every segment at once.
#pragma once

#include "engines/hopper/delta_rule/scan/ends.cuh"

namespace verglas::hopper::delta_rule {

/// float32 [split point, head, K, V + K], with K and V padded. Merging replaces each N by the state at that split
/// point.
struct Summaries {
  float* data;
  int heads, keys, values;

  __host__ __device__ int width() const { return values + keys; }
  __device__ float* at(int split_point, int head) const {
    return data + (int64_t{split_point} * heads + head) * keys * width();
  }
  __device__ StateMatrix matrix(int split_point, int head) const {
    return {at(split_point, head), DType::float32, keys, width(), width(), 1};
  }

  static Summaries allocate(WorkspaceAllocator& workspace, int split_points, int heads, int keys, int values) {
    return {workspace.allocate<float>(int64_t{split_points} * heads * keys * (values + keys)), heads, keys, values};
  }
};

/// In reverse, the state is a gradient, and each split point has the summary of the segment after it.
struct Merge {
  Summaries summaries;
  Ends ends;
};

/// `reverse` may be null.
void launch_merges(const Segments& segments, int split_points, const Merge& forward, const Merge* reverse,
                   const Call& call);

}  // namespace verglas::hopper::delta_rule
