// The matmuls of a mixture of experts. Expert e owns the rows from offsets[e - 1] (or 0) up to offsets[e].
//
// Each of the two operands of a GEMM is a float tensor, or block-scaled along the summed axis (see quantize.h).
// Two float operands have one dtype. Sums are in float32.
#pragma once

#include "verglas/ops/quantize.h"

namespace verglas {

/// The most experts that any op takes.
constexpr int64_t kMaxExperts = 1024;

/// y[m] = prob[m] (alpha[e] row_scale[m] x[m] w[e]' + bias_scale[m] bias[e]) for row m of expert e.
/// Rows past the last offset affect nothing, and their results are zero.
struct GroupedMatmul {
  static constexpr std::string_view kName = "grouped_matmul";

  Format x_format = Format::none, w_format = Format::none;
  /// By default the dtype of a float operand, or bfloat16 if there is none.
  std::optional<DType> out_dtype{};
  VERGLAS_FIELDS(x_format, w_format, out_dtype)

  template <class T>
  struct Inputs {
    T x{};        ///< [M,K]
    T w{};        ///< [E,N,K], or with `w_pointers` any one expert's [N,K]
    T offsets{};  ///< [E], int32 or int64
    T x_scales{}, x_norm{}, w_scales{}, w_norm{};
    /// Optional, int64: [E] addresses of separately allocated experts, and of their scales. Each has the strides and
    /// at least the alignment of `w`, or of `w_scales`.
    T w_pointers{}, w_scale_pointers{};
    /// Each is optional, and of any float dtype: [M], [E], [M], [E,N], [M].
    T prob{}, alpha{}, row_scale{}, bias{}, bias_scale{};
    /// Optional, int32 or int64: [M]. Row m is then x[x_rows[m]], or zeros if x, which is [T,K], has no such row.
    T x_rows{};
    T w_zeros{};  ///< [E,N,blocks], with `w_pointers` too
    VERGLAS_FIELDS(x, w, offsets, x_scales, x_norm, w_scales, w_norm, w_pointers, w_scale_pointers, prob, alpha,
                   row_scale, bias, bias_scale, x_rows, w_zeros)
  };

  template <class T>
  struct Outputs {
    T y{};  ///< [M,N]
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// The same with one expert, which owns every row: w is [N,K], alpha [1] and bias [N], with no offsets or pointers.
struct Matmul {
  static constexpr std::string_view kName = "matmul";

  Format x_format = Format::none, w_format = Format::none;
  std::optional<DType> out_dtype{};
  VERGLAS_FIELDS(x_format, w_format, out_dtype)

  template <class T>
  struct Inputs {
    T x{}, w{}, x_scales{}, x_norm{}, w_scales{}, w_norm{}, prob{}, alpha{}, row_scale{}, bias{}, bias_scale{};
    T w_zeros{};
    VERGLAS_FIELDS(x, w, x_scales, x_norm, w_scales, w_norm, prob, alpha, row_scale, bias, bias_scale, w_zeros)
  };
  template <class T>
  using Outputs = GroupedMatmul::Outputs<T>;

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
};

/// dw[e] = alpha[e] dy[rows of e]' x[rows of e], which is exactly zero for an empty expert. Block-scaled operands have
/// their blocks along tokens, and come with their padded offsets.
struct GroupedMatmulWgrad {
  static constexpr std::string_view kName = "grouped_matmul_wgrad";
  static constexpr std::string_view kInPlace = "accumulator";

  Format dy_format = Format::none, x_format = Format::none;
  std::optional<DType> out_dtype{};
  VERGLAS_FIELDS(dy_format, x_format, out_dtype)

  template <class T>
  struct Inputs {
    T dy{};       ///< [M,N]
    T x{};        ///< [M,K]
    T offsets{};  ///< [E], int32 or int64. Without them the GEMM is dense, and [N,K]
    T dy_scales{}, dy_norm{}, x_scales{}, x_norm{};
    T accumulator{};  ///< optional, float32: [E,N,K]. The GEMM is added to it, and there is no output
    /// At most one, for a float operand: as `GroupedMatmul`'s `x_rows`.
    T dy_rows{}, x_rows{};
    T alpha{};  ///< optional, of any float dtype: [E], or [1] without offsets
    VERGLAS_FIELDS(dy, x, offsets, dy_scales, dy_norm, x_scales, x_norm, accumulator, dy_rows, x_rows, alpha)
  };

  template <class T>
  struct Outputs {
    T dw{};  ///< [E,N,K]
    VERGLAS_FIELDS(dw)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
