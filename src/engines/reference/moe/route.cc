#include "verglas/ops/route.h"

#include "engines/reference/matmul/values.h"

namespace verglas::reference {
namespace {

void route(const Route& op, const Route::Inputs<TensorView>& in, const Route::Outputs<TensorView>& out) {
  host::fill(out.tokens, -1);
  host::fill(out.rows, -1);
  if (out.prob) host::fill(out.prob, 0);
  int64_t row = 0;
  for (int64_t e = 0; e < op.experts; ++e) {
    for (int64_t t = 0; t < out.rows.shape[0]; ++t) {
      for (int64_t j = 0; j < out.rows.shape[1]; ++j) {
        if (host::index_at(in.topk_indices, t, j) != e) continue;
        host::put(out.tokens, static_cast<double>(t), row);
        host::put(out.rows, static_cast<double>(row), t, j);
        if (out.prob) host::put(out.prob, host::at(in.topk_weights, t, j), row);
        ++row;
      }
    }
    host::put(out.offsets, static_cast<double>(row), e);
  }
}

void combine(const Combine& /*op*/, const Combine::Inputs<TensorView>& in, const Combine::Outputs<TensorView>& out) {
  for (int64_t t = 0; t < out.y.shape[0]; ++t) {
    for (int64_t h = 0; h < out.y.shape[1]; ++h) {
      double sum = 0;
      for (int64_t j = 0; j < in.rows.shape[1]; ++j) {
        if (const auto row = host::index_below(in.x.shape[0], in.rows, t, j)) sum += host::at(in.x, *row, h);
      }
      host::put(out.y, sum, t, h);
    }
  }
}

void route_backward(const RouteBackward& /*op*/, const RouteBackward::Inputs<TensorView>& in,
                    const RouteBackward::Outputs<TensorView>& out) {
  const int64_t tokens = in.rows.shape[0], rows = in.d_prob.shape[0];
  for (int64_t t = 0; t < tokens; ++t) {
    for (int64_t j = 0; j < in.rows.shape[1]; ++j) {
      const auto row = host::index_below(rows, in.rows, t, j);
      const auto e = row && in.bias ? host::index_below(in.bias.shape[0], in.topk_indices, t, j) : std::nullopt;
      double sum = row ? host::at(in.d_prob, *row) : 0;
      for (int64_t h = 0; e && h < in.bias.shape[1]; ++h) sum += host::at(in.d_y, t, h) * host::at(in.bias, *e, h);
      host::put(out.d_topk_weights, sum, t, j);
    }
  }
  if (!in.bias) return;
  const std::vector<int64_t> experts = experts_of_rows(in.offsets, rows);
  for (int64_t h = 0; h < in.bias.shape[1]; ++h) {
    std::vector<double> sums(in.bias.shape[0]);
    for (int64_t m = 0; m < rows && experts[m] >= 0; ++m) {
      const auto t = host::index_below(tokens, in.tokens, m);
      if (t) sums[experts[m]] += host::at(in.prob, m) * host::at(in.d_y, *t, h);
    }
    for (int64_t e = 0; e < in.bias.shape[0]; ++e) host::put(out.d_bias, sums[e], e, h);
  }
}

void scale_rows(const ScaleRows& /*op*/, const ScaleRows::Inputs<TensorView>& in,
                const ScaleRows::Outputs<TensorView>& out) {
  for (int64_t m = 0; m < in.x.shape[0]; ++m) {
    const auto row = in.other_rows ? host::index_below(in.other.shape[0], in.other_rows, m) : m;
    double dot = 0;
    for (int64_t n = 0; n < in.x.shape[1]; ++n) {
      if (in.other && row) dot += host::at(in.x, m, n) * host::at(in.other, *row, n);
      if (out.y) host::put(out.y, factor_at(in.scale, m) * host::at(in.x, m, n), m, n);
    }
    if (out.dots) host::put(out.dots, dot, m);
  }
}

}  // namespace

void add_routing(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<Route>(route));
  kernels.push_back(kernel_of<Combine>(combine));
  kernels.push_back(kernel_of<RouteBackward>(route_backward));
  kernels.push_back(kernel_of<ScaleRows>(scale_rows));
}

}  // namespace verglas::reference
