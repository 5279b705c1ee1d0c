// Routing between T tokens, each of which chooses k experts, and the M = T k rows of a grouped matmul.
#pragma once

#include "verglas/op.h"

namespace verglas {

/// Sorts the choices by expert, keeping their order within each. A choice outside [0,E) gets no row.
struct Route {
  static constexpr std::string_view kName = "route";

  /// E, from 1 to 1024.
  int64_t experts = 0;
  VERGLAS_FIELDS(experts)

  template <class T>
  struct Inputs {
    T topk_indices{};  ///< [T,k], int32 or int64, with T k under 2^31
    T topk_weights{};  ///< optional, of a float dtype: [T,k]
    VERGLAS_FIELDS(topk_indices, topk_weights)
  };

  template <class T>
  struct Outputs {
    T offsets{};  ///< [E], int32: the end row of each expert
    T tokens{};   ///< [M], int32: the token of each row, or -1 past the last offset
    T rows{};     ///< [T,k], int32: the row of each choice, or -1
    T prob{};     ///< with `topk_weights`: [M], float32, the weight of each row, or 0 past the last offset
    VERGLAS_FIELDS(offsets, tokens, rows, prob)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// y[t] = sum over j of x[rows[t,j]], in float32 and in the order of j. A row outside [0,M) adds nothing.
struct Combine {
  static constexpr std::string_view kName = "combine";
  VERGLAS_FIELDS()

  template <class T>
  struct Inputs {
    T x{};     ///< [M,H]: bfloat16, float16 or float32
    T rows{};  ///< [T,k], int32 or int64
    VERGLAS_FIELDS(x, rows)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< [T,H] in x's dtype
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// The gradient of `Route`'s weights, given that of its `prob`. The bias of an expert's last GEMM is multiplied by
/// prob too, so its gradient, and its share of the weights', are found here:
///
///   d_topk_weights[t,j] = d_prob[rows[t,j]] + d_y[t] . bias[topk_indices[t,j]], or 0 for a choice with no row
///   d_bias[e] = sum over the rows m of e of prob[m] d_y[tokens[m]]
struct RouteBackward {
  static constexpr std::string_view kName = "route_backward";
  VERGLAS_FIELDS()

  template <class T>
  struct Inputs {
    T d_prob{};  ///< [M], of a float dtype
    T rows{};
    T bias{};  ///< optional, of a float dtype: [E,H]. The operands below come with it
    T d_y{};   ///< [T,H], of a float dtype
    T topk_indices{}, offsets{}, tokens{}, prob{};
    VERGLAS_FIELDS(d_prob, rows, bias, d_y, topk_indices, offsets, tokens, prob)
  };

  template <class T>
  struct Outputs {
    T d_topk_weights{};  ///< [T,k], float32
    T d_bias{};          ///< with `bias`: [E,H], float32
    VERGLAS_FIELDS(d_topk_weights, d_bias)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// The backward pass of a factor for each row, such as `prob`: with x the gradient of the scaled rows and `other` the
/// rows themselves, y and `dots` are the gradients of the rows and of the factors. Both are computed in float32.
///
///   y[m] = scale[m] x[m]        dots[m] = x[m] . other[m]
struct ScaleRows {
  static constexpr std::string_view kName = "scale_rows";

  /// That of y. By default x's.
  std::optional<DType> out_dtype{};
  VERGLAS_FIELDS(out_dtype)

  /// Each float has any float dtype. Without `scale` and `other`, y is x converted to `out_dtype`, which must be given.
  template <class T>
  struct Inputs {
    T x{};      ///< [M,N]
    T scale{};  ///< [M]
    T other{};  ///< [M,N], or with `other_rows` [R,N]
    /// Optional, int32 or int64: [M]. Row m then meets other[other_rows[m]], and its dot is 0 if there is no such row.
    T other_rows{};
    VERGLAS_FIELDS(x, scale, other, other_rows)
  };

  template <class T>
  struct Outputs {
    T y{};     ///< unless there is an `other` and no `scale`: [M,N]
    T dots{};  ///< with `other`: [M], float32
    VERGLAS_FIELDS(y, dots)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

}  // namespace verglas
