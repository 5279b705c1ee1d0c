// How much a delta rule's forward pass may keep for its backward pass. Only the engine knows the layout.
#pragma once

#include "ops/delta_rule/sizes.h"

namespace verglas::delta {

/// The spec of `saved_states`, for a call whose v is like `v`.
///
/// For each row of v it has at most room for a 16-bit row of updates and a 64th of a 16-bit state, which make 768 bytes
/// at K = V = 128, and a 24th more for sequences that end inside a chunk. A scalar gate takes only what its chunks can
/// use. A vector gate adds room for each chunk's two triangular matrices and its log decays, but no engine saves its
/// states if K is over 128.
inline TensorSpec saved_states_spec(const DeltaRule& op, const Sizes& s, bool packed, const TensorSpec& v) {
  const int64_t keys = (s.key_size + 15) / 16 * 16, values = (s.value_size + 63) / 64 * 64;
  const int64_t updates = s.tokens * op.num_householder, rows = s.batch * updates * s.v_heads;
  const auto blocks_of = [&](int64_t length) {
    return packed ? updates / length + s.sequences : s.batch * ((updates + length - 1) / length);
  };
  const int64_t by_row = (keys * values / 32 + 2 * values) * 25 / 24;
  // Updates are padded to eight tokens, float16 has scales, and the parts are aligned.
  const int64_t by_chunk = 2 * values * (keys + (v.dtype == DType::float16 ? 1 : 0));
  const int64_t usable = s.v_heads * (blocks_of(64) * by_chunk + blocks_of(8) * 16 * values) + 512;
  const int64_t bytes = !has_vector_gate(op.variant) ? std::min(rows * by_row, usable)
                        : s.key_size <= 128          ? rows * (by_row + 600)
                                                     : 0;
  return TensorSpec::contiguous(DType::uint8, {bytes}, v.device);
}

}  // namespace verglas::delta
