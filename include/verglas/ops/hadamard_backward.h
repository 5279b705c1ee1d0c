// The gradient of `Hadamard` along features. The transform is orthogonal, so this is also its inverse:
//
//   d_x_j = sign_j sum_i (-1)^popcount(i & j) d_y_i / sqrt(size)
#pragma once

#include "verglas/graph.h"

namespace verglas {

/// It expands into a `Hadamard` without signs, and then `FlipSigns` if there are any.
struct HadamardBackward {
  static constexpr std::string_view kName = "hadamard_backward";

  int64_t size = 16;
  VERGLAS_FIELDS(size)

  template <class T>
  struct Inputs {
    T d_y{};    ///< [M,K]: bfloat16, float16 or float32
    T signs{};  ///< optional, as in `Hadamard`
    VERGLAS_FIELDS(d_y, signs)
  };

  template <class T>
  struct Outputs {
    T d_x{};  ///< like d_y
    VERGLAS_FIELDS(d_x)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// y[m,k] = -x[m,k] where signs[k mod size] is negative, and x[m,k] elsewhere.
struct FlipSigns {
  static constexpr std::string_view kName = "flip_signs";

  VERGLAS_FIELDS()

  template <class T>
  struct Inputs {
    T x{};      ///< [M,K]: bfloat16, float16 or float32
    T signs{};  ///< of a float dtype: [size], where size is one that `Hadamard` takes for x
    VERGLAS_FIELDS(x, signs)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< like x
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

}  // namespace verglas
