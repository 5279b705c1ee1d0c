// Views of the channels of a projection, which are its last axis.
#pragma once

#include "verglas/graph.h"

namespace verglas::layer {

/// `count` indices of x's `axis`, from `first`. Absent if x is.
inline Value narrowed(Graph& graph, Value x, int axis, int64_t first, int64_t count) {
  if (!x) return x;
  TensorSpec spec = graph.spec(x);
  if (spec.shape[axis] == count) return x;
  spec.shape[axis] = count;
  return graph.view(x, spec.shape, spec.strides, first * spec.strides[axis]);
}

/// [B,T,heads size] as [B,T,heads,size].
inline Value as_heads(Graph& graph, Value x, int64_t size) {
  const TensorSpec spec = graph.spec(x);
  return graph.view(x, {spec.shape[0], spec.shape[1], spec.shape[2] / size, size},
                    {spec.strides[0], spec.strides[1], size * spec.strides[2], spec.strides[2]});
}

/// A dense [B,T,heads,size] as [B,T,heads size]. A tensor that has no axis of heads stays as it is.
inline Value as_channels(Graph& graph, Value x) {
  const TensorSpec spec = graph.spec(x);
  if (spec.rank() == 3) return x;
  const Dims shape{spec.shape[0], spec.shape[1], spec.shape[2] * spec.shape[3]};
  return graph.view(x, shape, TensorSpec::contiguous(spec.dtype, shape).strides);
}

/// Hands out a tensor's channels from the first to the last.
class Channels {
 public:
  Channels(Graph& graph, Value whole) : graph_(graph), whole_(whole) {}

  Value take(int64_t count) {
    next_ += count;
    return narrowed(graph_, whole_, -1, next_ - count, count);
  }

 private:
  Graph& graph_;
  Value whole_;
  int64_t next_ = 0;
};

}  // namespace verglas::layer
