// Numbers the chunks of all sequences, without a prefix sum over their lengths.
//
// Packed sequence n starts at index offset / length + n, which leaves room for the short last chunk of each sequence
// before it. So each leaves at most one index unused. The rows of a batch all have `per_batch` chunks.
#pragma once

#include "device/tensor.cuh"

namespace verglas::gpu {

/// How many indices there are. `tokens` counts all packed sequences, or one row of a batch.
template <class Int>
constexpr Int chunk_count(bool packed, Int tokens, Int sequences, Int length) {
  return packed && sequences > 0 ? tokens / length + sequences : sequences * ceil_div(tokens, length);
}

/// The index of the chunk of `sequence` that starts at token `begin`.
template <class Int>
constexpr Int chunk_index(bool packed, Int begin, Int sequence, Int per_batch, Int length) {
  return begin / length + sequence * (packed ? 1 : per_batch);
}

}  // namespace verglas::gpu
