// Routing, and the sums that undo it.
#include "verglas/ops/route.h"

#include <numeric>

#include "engines/cpu/moe/row_sums.h"
#include "host/indices.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

// A counting sort.
void route(const Call& call, int /*threads*/) {
  const auto in = call.inputs<Route>();
  const auto out = call.outputs<Route>();
  const int64_t experts = out.offsets.shape[0];
  const auto for_each_choice = [&](auto visit) {
    for (int64_t t = 0; t < out.rows.shape[0]; ++t) {
      for (int64_t j = 0; j < out.rows.shape[1]; ++j) visit(t, j, host::index_below(experts, in.topk_indices, t, j));
    }
  };
  std::array<int, kMaxExperts + 1> next{};
  for_each_choice([&](int64_t, int64_t, std::optional<int64_t> e) { ++next[e.value_or(experts)]; });
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for_each_choice([&](int64_t t, int64_t j, std::optional<int64_t> e) {
    const int row = next[e.value_or(experts)]++;
    host::put(out.rows, e ? row : -1, t, j);
    host::put(out.tokens, e ? static_cast<double>(t) : -1, row);
    if (out.prob) host::put(out.prob, e ? host::at(in.topk_weights, t, j) : 0, row);
  });
  for (int64_t e = 0; e < experts; ++e) host::put(out.offsets, next[e], e);
}

void combine(const Call& call, int threads) {
  const auto in = call.inputs<Combine>();
  sum_rows(matrix_of({call.outputs<Combine>().y}), matrix_of({in.x}), threads, [&](int64_t t, auto add) {
    for (int64_t j = 0; j < in.rows.shape[1]; ++j) add(host::index_below(in.x.shape[0], in.rows, t, j), 1);
  });
}

void route_backward(const Call& call, int threads) {
  const auto in = call.inputs<RouteBackward>();
  const auto out = call.outputs<RouteBackward>();
  const Matrix dy = matrix_of({in.d_y}), bias = matrix_of({in.bias});
  const int64_t rows = in.d_prob.shape[0];
  parallel_for(in.rows.shape[0], threads, [&](int64_t t, int) {
    for (int64_t j = 0; j < in.rows.shape[1]; ++j) {
      const auto row = host::index_below(rows, in.rows, t, j);
      const auto e = row && bias ? host::index_below(bias.rows, in.topk_indices, t, j) : std::nullopt;
      host::put(out.d_topk_weights, (row ? host::at(in.d_prob, *row) : 0) + (e ? dot(dy, t, bias, *e) : 0), t, j);
    }
  });
  sum_rows(matrix_of({out.d_bias}), dy, threads, [&](int64_t e, auto add) {
    for (int64_t m = expert_end(in.offsets, e - 1, rows); m < expert_end(in.offsets, e, rows); ++m) {
      add(host::index_below(dy.rows, in.tokens, m), static_cast<float>(host::at(in.prob, m)));
    }
  });
}

void scale_rows(const Call& call, int threads) {
  const auto in = call.inputs<ScaleRows>();
  const auto out = call.outputs<ScaleRows>();
  const Matrix x = matrix_of({in.x}), other = matrix_of({in.other});
  parallel_for(other ? x.rows : 0, threads, [&](int64_t m, int) {
    const auto row = in.other_rows ? host::index_below(other.rows, in.other_rows, m) : m;
    host::put(out.dots, row ? dot(x, m, other, *row) : 0, m);
  });
  sum_rows(matrix_of({out.y}), x, threads, [&](int64_t m, auto add) { add(m, factor_at(in.scale, m)); });
}

}  // namespace
}  // namespace verglas::cpu::VERGLAS_ISA::gemm

void verglas::cpu::VERGLAS_ISA::add_routing(std::vector<Kernel>& kernels) {
  kernels.push_back(gemm::kernel_of(Route::kName, gemm::route));
  kernels.push_back(gemm::kernel_of(Combine::kName, gemm::combine));
  kernels.push_back(gemm::kernel_of(RouteBackward::kName, gemm::route_backward));
  kernels.push_back(gemm::kernel_of(ScaleRows::kName, gemm::scale_rows));
  gemm::add_factor_kernels(kernels);
}
