// The Hadamard transform of each block of `size` elements along one axis:
//
//   y_i = sum_j (-1)^popcount(i & j) sign_j x_j / sqrt(size)
#pragma once

#include "verglas/ops/quantize.h"

namespace verglas {

struct Hadamard {
  static constexpr std::string_view kName = "hadamard";

  /// 16, 32, 64 or 128. Along features it must divide K.
  int64_t size = 16;
  Axis axis = Axis::features;
  /// Along tokens, pad each expert to blocks of this many rows if that is more than `size`. With the block of a format,
  /// the result can be quantised along tokens with no offsets.
  std::optional<int64_t> pad_to{};
  VERGLAS_FIELDS(size, axis, pad_to)

  template <class T>
  struct Inputs {
    T x{};        ///< [M,K]: bfloat16, float16 or float32
    T signs{};    ///< optional, of a float dtype: [size]. sign_j is -1 where this is negative, and 1 elsewhere
    T offsets{};  ///< optional: [E] end rows. Rows past the last count as zeros
    VERGLAS_FIELDS(x, signs, offsets)
  };

  template <class T>
  struct Outputs {
    T y{};               ///< in x's dtype: [M,K], or along tokens with the rows that `Axis` describes
    T padded_offsets{};  ///< along tokens, with `offsets`: [E] end rows in y
    VERGLAS_FIELDS(y, padded_offsets)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
