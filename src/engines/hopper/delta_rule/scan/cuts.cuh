// Carries the state across the cuts of a sequence, exactly.
//
// A segment maps its entering state S to M S + N, where N is its result from zero, and M its result from S = I with
// v = 0. So a scan over the widened state [0 | I] gives the summary [N | M] of every segment at once.
#pragma once

#include "engines/hopper/delta_rule/segments.cuh"

namespace verglas::hopper::delta_rule {

/// One head's K x V state in global memory, in float32 or bfloat16. Without a dtype it is absent.
struct StateMatrix {
  void* data;
  DType dtype;
  int keys, values;
  int64_t key_stride, value_stride;
};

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

/// A caller's [N,HV,K,V] state, which may be absent.
struct StateTensor {
  gpu::Tensor<4> tensor;
  int keys, values;

  StateTensor() = default;
  explicit StateTensor(const TensorView& key_first)
      : tensor(key_first),
        keys(key_first ? static_cast<int>(key_first.shape[2]) : 0),
        values(key_first ? static_cast<int>(key_first.shape[3]) : 0) {}

  __device__ StateMatrix matrix(int sequence, int head) const {
    const int64_t offset = tensor.offset(sequence, head) * (tensor.dtype == DType::float32 ? 4 : 2);
    return {tensor.as<std::byte>() + offset, tensor.dtype, keys, values, tensor.strides[2], tensor.strides[3]};
  }
};

/// In reverse, the state is a gradient, and each cut has the summary of the segment after it.
void launch_fold(const Segments& segments, int cuts, bool reverse, const Summaries& summaries, const StateTensor& first,
                 const Call& call);

}  // namespace verglas::hopper::delta_rule
