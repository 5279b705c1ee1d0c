#include "engines/reference/matmul/values.h"
#include "verglas/ops/matmul_backward.h"

namespace verglas::reference {
namespace {

// 0 if the two are absent.
double dot(const TensorView& a, int64_t a_row, const TensorView& b, int64_t b_row) {
  double sum = 0;
  for (int64_t i = 0; a && i < a.shape[1]; ++i) sum += host::at(a, a_row, i) * host::at(b, b_row, i);
  return sum;
}

void factors_backward(const MatmulFactorsBackward& /*op*/, const MatmulFactorsBackward::Inputs<TensorView>& in,
                      const MatmulFactorsBackward::Outputs<TensorView>& out) {
  const auto put = [](const TensorView& x, double value, auto... index) {
    if (x) host::put(x, value, index...);
  };
  for (const TensorView& x : detail::list_fields<TensorView>(out)) {
    if (x) host::fill(x, 0);
  }
  for (int64_t e = 0, m = 0; e < in.offsets.shape[0]; ++e) {
    double d_alpha = 0;
    std::vector<double> d_bias(in.bias ? in.bias.shape[1] : 0);
    for (; m < host::index_at(in.offsets, e); ++m) {
      const double prob = factor_at(in.prob, m), alpha = factor_at(in.alpha, e);
      const double row_scale = factor_at(in.row_scale, m), bias_scale = factor_at(in.bias_scale, m);
      const double p = dot(in.dgrad, m, in.x, m), b = dot(in.d_y, m, in.bias, e);
      for (int64_t k = 0; out.d_x && k < in.x.shape[1]; ++k) {
        host::put(out.d_x, prob * alpha * row_scale * host::at(in.dgrad, m, k), m, k);
      }
      put(out.d_prob, alpha * row_scale * p + bias_scale * b, m);
      put(out.d_row_scale, prob * alpha * p, m);
      put(out.d_bias_scale, prob * b, m);
      d_alpha += prob * row_scale * p;
      for (int64_t n = 0; n < std::ssize(d_bias); ++n) d_bias[n] += prob * bias_scale * host::at(in.d_y, m, n);
    }
    put(out.d_alpha, d_alpha, e);
    for (int64_t n = 0; n < std::ssize(d_bias); ++n) put(out.d_bias, d_bias[n], e, n);
  }
}

void normalize_prob(const NormalizeProb& /*op*/, const NormalizeProb::Inputs<TensorView>& in,
                    const NormalizeProb::Outputs<TensorView>& out) {
  host::fill(out.by_row, 0);
  for (int64_t e = 0, begin = 0; e < in.offsets.shape[0]; ++e) {
    const int64_t end = host::index_at(in.offsets, e);
    double largest = 0;
    for (int64_t m = begin; m < end; ++m) largest = std::fmax(largest, std::abs(host::at(in.prob, m)));
    const double power = largest > 0 ? std::exp2(std::clamp(std::ceil(std::log2(largest)), -126.0, 126.0)) : 1;
    for (; begin < end; ++begin) host::put(out.by_row, host::at(in.prob, begin) / power, begin);
    host::put(out.by_expert, power * factor_at(in.alpha, e), e);
  }
}

}  // namespace

void add_factors(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<MatmulFactorsBackward>(factors_backward));
  kernels.push_back(kernel_of<NormalizeProb>(normalize_prob));
}

}  // namespace verglas::reference
