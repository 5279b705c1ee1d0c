#include "engines/reference/matmul/values.h"

namespace verglas::reference {
namespace {

using matmul::Matrix;
using matmul::matrix_of;

// One matrix of a batch, dequantised: [row][column].
std::vector<std::vector<double>> values_of(const Matrix& m, int64_t batch) {
  std::vector values(m.rows, std::vector<double>(m.columns));
  for (int64_t row = 0; row < m.rows; ++row) {
    for (int64_t column = 0; column < m.columns; ++column) values[row][column] = value_at(m, batch, row, column);
  }
  return values;
}

template <class O, class Inputs>
void multiply(const O& op, const Inputs& in, const Matrix& weights, const TensorView& offsets, const TensorView& y) {
  const auto x = values_of(matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format), 0);
  const std::vector<int64_t> experts = experts_of_rows(offsets, y.shape[0]);
  std::vector<std::vector<double>> w;
  host::fill(y, 0);
  for (int64_t m = 0; m < y.shape[0] && experts[m] >= 0; ++m) {
    const int64_t e = experts[m];
    if (m == 0 || e != experts[m - 1]) w = values_of(weights, e);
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
  multiply(op, in, matrix_of({in.w, in.w_scales, in.w_norm, in.w_pointers, in.w_scale_pointers}, op.w_format),
           in.offsets, out.y);
}

void dense(const Matmul& op, const Matmul::Inputs<TensorView>& in, const Matmul::Outputs<TensorView>& out) {
  multiply(op, in, matrix_of({in.w, in.w_scales, in.w_norm}, op.w_format), {}, out.y);
}

void wgrad(const GroupedMatmulWgrad& op, const GroupedMatmulWgrad::Inputs<TensorView>& in,
           const GroupedMatmulWgrad::Outputs<TensorView>& out) {
  const Matrix dy_matrix = matrix_of({in.dy, in.dy_scales, in.dy_norm}, op.dy_format, Axis::tokens);
  const auto dy = values_of(dy_matrix, 0);
  const auto x = values_of(matrix_of({in.x, in.x_scales, in.x_norm}, op.x_format, Axis::tokens), 0);
  const std::vector<int64_t> experts = experts_of_rows(in.offsets, dy_matrix.columns);
  const TensorView& dw = in.accumulator ? in.accumulator : out.dw;
  for (int64_t e = 0, begin = 0; e < dw.shape[0]; ++e) {
    const int64_t end = begin + std::ranges::count(experts, e);
    for (int64_t n = 0; n < dw.shape[1]; ++n) {
      for (int64_t k = 0; k < dw.shape[2]; ++k) {
        double sum = in.accumulator ? host::at(dw, e, n, k) : 0;
        for (int64_t m = begin; m < end; ++m) sum += dy[n][m] * x[k][m];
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
}

}  // namespace verglas::reference
