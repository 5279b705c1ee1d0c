#pragma once

#include "verglas/ops/glu.h"

namespace verglas::matmul {

/// The `Glu` or the `GluBackward` inside an op that repeats their options.
template <class G, class O>
G glu_of(const O& op, Activation activation) {
  return {.activation = activation,
          .glu_layout = op.glu_layout,
          .limit = op.limit,
          .offset = op.offset,
          .slope = op.slope,
          .lower_limit = op.lower_limit,
          .cap = op.cap,
          .value_cap = op.value_cap};
}

}  // namespace verglas::matmul
