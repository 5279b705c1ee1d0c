// The gradients of a grouped matmul's factors and bias.
#include <numeric>

#include "engines/cpu/moe/row_sums.h"
#include "ops/matmul/power_of_two.h"
#include "verglas/ops/matmul_backward.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {
namespace {

using Inputs = MatmulFactorsBackward::Inputs<TensorView>;
using Outputs = MatmulFactorsBackward::Outputs<TensorView>;

void put(const TensorView& x, double value, int64_t i) {
  if (x) host::put(x, value, i);
}

// The expert of a row, or none past the last offset.
std::optional<int64_t> expert_of(const TensorView& offsets, int64_t row) {
  int64_t low = 0, high = offsets.shape[0];
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    host::index_at(offsets, middle) <= row ? low = middle + 1 : high = middle;
  }
  return low < offsets.shape[0] ? std::optional(low) : std::nullopt;
}

// The gradients of the three factors of each row. Also writes each row's term of d_alpha, unless that is null.
void differentiate_rows(const Inputs& in, const Outputs& out, int64_t rows, float* alpha_terms, int threads) {
  const Matrix dgrad = matrix_of({in.dgrad}), x = matrix_of({in.x}), bias = matrix_of({in.bias});
  const Matrix d_y = out.d_prob || out.d_bias_scale ? matrix_of({in.d_y}) : Matrix{};
  parallel_for(rows, threads, [&](int64_t m, int) {
    const auto e = expert_of(in.offsets, m);
    if (!e) {
      for (const TensorView* gradient : {&out.d_prob, &out.d_row_scale, &out.d_bias_scale}) put(*gradient, 0, m);
      return;
    }
    const float prob = factor_at(in.prob, m), alpha = factor_at(in.alpha, *e), row_scale = factor_at(in.row_scale, m);
    const float p = dot(dgrad, m, x, m), b = dot(d_y, m, bias, *e);
    put(out.d_prob, p * alpha * row_scale + b * factor_at(in.bias_scale, m), m);
    put(out.d_row_scale, p * prob * alpha, m);
    put(out.d_bias_scale, b * prob, m);
    if (alpha_terms != nullptr) alpha_terms[m] = p * prob * row_scale;
  });
}

void factors_backward(const Call& call, int threads) {
  const auto in = call.inputs<MatmulFactorsBackward>();
  const auto out = call.outputs<MatmulFactorsBackward>();
  const int64_t rows = (in.dgrad ? in.dgrad : in.d_y).shape[0];
  const auto end = [&](int64_t e) { return expert_end(in.offsets, e, rows); };
  float* alpha_terms = out.d_alpha ? reinterpret_cast<float*>(call.workspace()) : nullptr;
  differentiate_rows(in, out, rows, alpha_terms, threads);
  for (int64_t e = 0; out.d_alpha && e < in.offsets.shape[0]; ++e) {
    put(out.d_alpha, std::accumulate(alpha_terms + end(e - 1), alpha_terms + end(e), 0.0), e);
  }
  sum_rows(matrix_of({out.d_x}), matrix_of({in.dgrad}), threads, [&](int64_t m, auto add) {
    const auto e = expert_of(in.offsets, m);
    if (e) add(m, factor_at(in.prob, m) * factor_at(in.row_scale, m) * factor_at(in.alpha, *e));
  });
  sum_rows(matrix_of({out.d_bias}), matrix_of({in.d_y}), threads, [&](int64_t e, auto add) {
    for (int64_t m = end(e - 1), last = end(e); m < last; ++m) {
      add(m, factor_at(in.prob, m) * factor_at(in.bias_scale, m));
    }
  });
}

Decision configure_factors_backward(const Problem& problem) {
  const auto run = [threads = problem.device.processors](const Call& call) { factors_backward(call, threads); };
  const bool sums_alpha = static_cast<bool>(problem.outputs<MatmulFactorsBackward>().d_alpha);
  const int64_t terms = sums_alpha ? problem.inputs<MatmulFactorsBackward>().dgrad.shape[0] : 0;
  return Launch{run, terms * size_of(DType::float32), std::string(kIsaName)};
}

void normalize_prob(const Call& call, int threads) {
  const auto in = call.inputs<NormalizeProb>();
  const auto out = call.outputs<NormalizeProb>();
  host::fill(out.by_row, 0);
  parallel_for(in.offsets.shape[0], threads, [&](int64_t e, int) {
    const int64_t begin = e > 0 ? host::index_at(in.offsets, e - 1) : 0, end = host::index_at(in.offsets, e);
    float largest = 0;
    for (int64_t m = begin; m < end; ++m) largest = std::fmax(largest, std::abs(factor_at(in.prob, m)));
    const float power = matmul::power_of_two_above(largest);
    for (int64_t m = begin; m < end; ++m) put(out.by_row, factor_at(in.prob, m) / power, m);
    put(out.by_expert, power * factor_at(in.alpha, e), e);
  });
}

}  // namespace

void add_factor_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = std::string(MatmulFactorsBackward::kName),
                     .chain = {MatmulFactorsBackward::kName},
                     .configure = configure_factors_backward});
  kernels.push_back(kernel_of(NormalizeProb::kName, normalize_prob));
}

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
