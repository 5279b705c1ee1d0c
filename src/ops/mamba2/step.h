// What decides the decay of a token, for engines that run on the host.
#pragma once

#include <cmath>

#include "host/elements.h"
#include "verglas/ops/mamba2.h"

namespace verglas::mamba {

/// A, whichever way it is given.
inline double rate_of(const Mamba2& op, const TensorView& given, int64_t head) {
  return op.A_is_log ? -std::exp(host::at(given, head)) : host::at(given, head);
}

/// Whether `seq_idx` changes at a token.
inline bool starts_anew(const TensorView& seq_idx, int64_t batch, int64_t token) {
  return seq_idx && token > 0 && host::index_at(seq_idx, batch, token) != host::index_at(seq_idx, batch, token - 1);
}

}  // namespace verglas::mamba
