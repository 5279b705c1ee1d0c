// Sums and dot products of rows, for the kernels of this folder.
#pragma once

#include "engines/cpu/matmul/segment.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "engines/cpu/simd/vector.h"
#include "host/elements.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {

/// x[i], or 1 if x is absent.
inline float factor_at(const TensorView& x, int64_t i) { return x ? static_cast<float>(host::at(x, i)) : 1; }

/// Row i of y is the sum of the multiples of x's rows that `terms(i, add)` names by calling `add(row, factor)`.
template <class Terms>
void sum_rows(const Matrix& y, const Matrix& x, int threads, const Terms& terms) {
  const int64_t segments = blocks_of(y.columns, kSegment);
  parallel_for(y.rows * segments, threads, [&](int64_t task, int) {
    const int64_t column = task % segments * kSegment, count = std::min<int64_t>(kSegment, y.columns - column);
    Segment sums{}, values;
    terms(task / segments, [&](std::optional<int64_t> row, float factor) {
      if (!row) return;
      load_span(values.data(), x, {0, *row, column, count});
      for (int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
    });
    store_span(sums.data(), y, {0, task / segments, column, count});
  });
}

/// 0 if `a` is absent.
inline float dot(const Matrix& a, int64_t a_row, const Matrix& b, int64_t b_row) {
  Vec total{};
  for (int64_t column = 0; column < a.columns; column += kSegment) {
    const int64_t count = std::min<int64_t>(kSegment, a.columns - column);
    Segment x{}, y{};
    load_span(x.data(), a, {0, a_row, column, count});
    load_span(y.data(), b, {0, b_row, column, count});
    for (int64_t i = 0; i < count; i += kLanes) total += load(&x[i]) * load(&y[i]);
  }
  return sum(total);
}

inline Kernel kernel_of(std::string_view op, void (*run)(const Call&, int threads)) {
  const auto configure = [run](const Problem& problem) -> Decision {
    return Launch{[run, threads = problem.device.processors](const Call& call) { run(call, threads); }, 0,
                  std::string(kIsaName)};
  };
  return {.name = std::string(op), .chain = {op}, .configure = configure};
}

void add_factor_kernels(std::vector<Kernel>& kernels);

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
