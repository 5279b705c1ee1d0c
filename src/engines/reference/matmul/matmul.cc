#include "engines/reference/matmul/values.h"

namespace verglas::reference {
namespace {

using matmul::Matrix;
using matmul::matrix_of;

// The rows of one matrix of a batch that `rows` names, or all of them, dequantised.
std::vector<std::vector<double>> rows_of(const Matrix& m, Axis axis, const TensorView& rows, int64_t batch = 0) {
  const bool flipped = axis == Axis::tokens;
  const int64_t tokens = flipped ? m.columns : m.rows, width = flipped ? m.rows : m.columns;
  std::vector values(rows ? rows.shape[0] : tokens, std::vector<double>(width));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const std::optional<int64_t> t = rows ? host::index_below(tokens, rows, i) : i;
    for (int64_t j = 0; t && j < width; ++j)
      values[i][j] = flipped ? value_at(m, batch, j, *t) : value_at(m, batch, *t, j);
  }
  return values;
}

template <class O, class Inputs>
void multiply(const O& op, const Inputs& in, const Matrix& weights, const TensorView& offsets, const TensorView& x_rows,
              const TensorView& y) {
  const auto x = rows_of(matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format), Axis::features, x_rows);
  const std::vector<int64_t> experts = experts_of_rows(offsets, y.shape[0]);
  std::vector<std::vector<double>> w;
  host::fill(y, 0);
  for (int64_t m = 0; m < y.shape[0] && experts[m] >= 0; ++m) {
    const int64_t e = experts[m];
    if (m == 0 || e != experts[m - 1]) w = rows_of(weights, Axis::features, {}, e);
    for (int64_t n = 0; n < y.shape[1]; ++n) {
      double sum = 0;
      for (size_t k = 0; k < x[m].size(); ++k) sum += x[m][k] * w[n][k];
      sum *= factor_at(in.alpha, e) * factor_at(in.row_scale, m);
      if (in.bias) sum += factor_at(in.bias_scale, m) * (offsets ? host::at(in.bias, e, n) : host::at(in.bias, n));
      host::put(y, factor_at(in.prob, m) * sum, m, n);
    }
  }
}

void grouped(const GroupedMatmul& op, const GroupedMatmul::Inputs<TensorView>& in,
             const GroupedMatmul::Outputs<TensorView>& out) {
  multiply(op, in,
           matrix_of({in.w, in.w_scales, in.w_norm, in.w_zeros, in.w_pointers, in.w_scale_pointers}, op.w_format),
           in.offsets, in.x_rows, out.y);
}

void dense(const Matmul& op, const Matmul::Inputs<TensorView>& in, const Matmul::Outputs<TensorView>& out) {
  multiply(op, in, matrix_of({in.w, in.w_scales, in.w_norm, in.w_zeros}, op.w_format), {}, {}, out.y);
}

void wgrad(const GroupedMatmulWgrad& op, const GroupedMatmulWgrad::Inputs<TensorView>& in,
           const GroupedMatmulWgrad::Outputs<TensorView>& out) {
  constexpr Axis kAxis = Axis::tokens;
  const auto dy = rows_of(matrix_of({in.dy, in.dy_scales, in.dy_norm}, op.dy_format, kAxis), kAxis, in.dy_rows);
  const auto x = rows_of(matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format, kAxis), kAxis, in.x_rows);
  const std::vector<int64_t> experts = experts_of_rows(in.offsets, std::ssize(dy));
  TensorView dw = in.accumulator ? in.accumulator : out.dw;
  if (!in.offsets) {
    dw.shape = {1, dw.shape[0], dw.shape[1]};
    dw.strides = {0, dw.strides[0], dw.strides[1]};
  }
  for (int64_t e = 0, begin = 0; e < dw.shape[0]; ++e) {
    const int64_t end = begin + std::ranges::count(experts, e);
    for (int64_t n = 0; n < dw.shape[1]; ++n) {
      for (int64_t k = 0; k < dw.shape[2]; ++k) {
        double sum = 0;
        for (int64_t m = begin; m < end; ++m) sum += dy[m][n] * x[m][k];
        if (begin < end) sum *= factor_at(in.alpha, e);
        if (in.accumulator) sum += host::at(dw, e, n, k);
        host::put(dw, sum, e, n, k);
      }
    }
    begin = end;
  }
}

}  // namespace

void add_matmul(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<GroupedMatmul>(grouped));
  kernels.push_back(kernel_of<Matmul>(dense));
  kernels.push_back(kernel_of<GroupedMatmulWgrad>(wgrad));
  add_glu(kernels);
  add_formats(kernels);
  add_factors(kernels);
}

}  // namespace verglas::reference
