// Carries the state across the cuts of a sequence, exactly.
//
// A segment maps its entering state S to M S + N, where N is its result from zero, and M its result from S = I with
// v = 0. So a scan over the widened state [0 | I] gives the summary [N | M] of every segment at once.
#pragma once

#include "engines/hopper/delta_rule/scan/ends.cuh"

namespace verglas::hopper::delta_rule {

/// float32 [cut, head, K, V + K], with K and V padded. Folding replaces each N by the state at that cut.
struct Summaries {
  float* data;
  int heads, keys, values;

  __host__ __device__ int width() const { return values + keys; }
  __device__ float* at(int cut, int head) const { return data + (int64_t{cut} * heads + head) * keys * width(); }
  __device__ StateMatrix matrix(int cut, int head) const {
    return {at(cut, head), DType::float32, keys, width(), width(), 1};
  }

  static Summaries carve(Carver& workspace, int cuts, int heads, int keys, int values) {
    return {workspace.take<float>(int64_t{cuts} * heads * keys * (values + keys)), heads, keys, values};
  }
};

/// In reverse, the state is a gradient, and each cut has the summary of the segment after it.
struct Fold {
  Summaries summaries;
  Ends ends;
};

/// `reverse` may be null.
void launch_folds(const Segments& segments, int cuts, const Fold& forward, const Fold* reverse, const Call& call);

}  // namespace verglas::hopper::delta_rule
