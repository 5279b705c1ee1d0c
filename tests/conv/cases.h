// Inputs for the convolution's tests.
#pragma once

#include "support/compare.h"

namespace verglas::test {

using ConvInputs = InputArrays<CausalConv1d>;

inline constexpr std::array kFloats{DType::bfloat16, DType::float16, DType::float32};

/// A copy of a rank-3 array with its last two axes stored the other way round.
inline Array swapped_in_memory(const Array& x) { return x.transposed(1, 2).to(x.dtype).transposed(1, 2); }

struct ConvCase {
  int64_t batch = 2, tokens = 40, channels = 16, width = 4;
  DType dtype = DType::bfloat16;
  bool time_contiguous = false;

  Array activations(Random& random) const {
    const Array x = random.normal(dtype, {batch, tokens, channels});
    return time_contiguous ? swapped_in_memory(x) : x;
  }
  ConvInputs inputs(Random& random) const {
    return {.x = activations(random),
            .weight = random.normal(dtype, {channels, width}, 1 / std::sqrt(width)),
            .bias = random.normal(dtype, {channels})};
  }
};

inline std::ostream& operator<<(std::ostream& out, const ConvCase& c) {
  return out << "B " << c.batch << ", T " << c.tokens << ", C " << c.channels << ", W " << c.width << ", " << c.dtype
             << (c.time_contiguous ? ", time contiguous" : "");
}

/// One case for each of a GPU's main kernels.
inline std::vector<ConvCase> one_of_each_layout(int64_t batch, int64_t tokens) {
  return {{batch, tokens, 16},
          {batch, tokens, 24, 6},
          {batch, tokens, 3, 8, DType::float32, true},
          {batch, tokens, 3, 4, DType::bfloat16, true},
          {batch, tokens, 5, 3, DType::float32, true},
          {batch, tokens, 5, 7, DType::float32},
          {batch, tokens, 2, 7, DType::bfloat16, true},
          {batch, tokens, 2, 9, DType::float16, true}};
}

inline InputArrays<CausalConv1dBackward> backward_inputs(const ConvInputs& in, const Array& d_y,
                                                         const Array& d_final_state = {}) {
  return {in.x, in.weight, in.bias, in.initial_state, in.cu_seqlens, in.seq_idx, d_y, d_final_state};
}

}  // namespace verglas::test
