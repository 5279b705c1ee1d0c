// Zeros the results of tokens that are in no sequence.
#pragma once

#include "host/elements.h"

namespace verglas::host {

/// Zeros some rows of x, which is [B,T,...] or absent.
inline void clear_tokens(TensorView x, const Sequence& rows) {
  if (!x || rows.begin >= rows.end) return;
  x.data = x.as<std::byte>() + offset_of(x, rows.batch, rows.begin) * size_of(x.dtype);
  x.shape[0] = 1;
  x.shape[1] = rows.end - rows.begin;
  fill(x, 0);
}

/// The same for the tokens before the first packed sequence and after the last. x may have several rows for each token.
inline void clear_unused_tokens(const TensorView& x, const TensorView& cu_seqlens, int64_t tokens) {
  if (!x || !cu_seqlens || tokens == 0) return;
  const auto row = [&](int64_t n) {
    return std::clamp<int64_t>(index_at(cu_seqlens, n), 0, tokens) * (x.shape[1] / tokens);
  };
  clear_tokens(x, {0, 0, row(0)});
  clear_tokens(x, {0, row(cu_seqlens.shape[0] - 1), x.shape[1]});
}

}  // namespace verglas::host
