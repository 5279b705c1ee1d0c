// Views for the ops that expand into others.
#pragma once

#include <utility>

#include "verglas/graph.h"

namespace verglas {

/// x with its last two axes exchanged.
inline Value transposed(Graph& graph, Value x) {
  TensorSpec spec = graph.spec(x);
  std::swap(spec.shape[-2], spec.shape[-1]);
  std::swap(spec.strides[-2], spec.strides[-1]);
  return graph.view(x, spec.shape, spec.strides);
}

}  // namespace verglas
