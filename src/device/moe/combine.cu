// From rows back to tokens: the results, and the gradients of the routing weights.
#include "device/flat_grid.cuh"
#include "device/indices.cuh"
#include "device/matmul/kernels.h"
#include "device/matmul/run.cuh"
#include "device/moe/kernels.h"
#include "device/vector.cuh"
#include "verglas/ops/route.h"

namespace verglas::moe {
namespace {

using namespace matmul;
using gpu::flat_grid, gpu::thread_index;

constexpr int kThreads = gpu::kFlatThreads, kNone = gpu::Indices<2>::kNone;

// A thread sums `kRuns` runs of eight columns for one token. They are `lanes` runs apart.
constexpr int kRuns = 2;

struct Sum {
  Matrix x, y;
  gpu::Indices<2> rows;
  int top_k;
  int64_t lanes;

  __device__ Span run(int i) const {
    return {0, thread_index() / lanes, (thread_index() % lanes + i * lanes) * 8, y.columns};
  }
};

// For dense rows of 16-bit values, eight runs of which are in flight at once.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_vectors(const __grid_constant__ Sum a) {
  constexpr int kAtOnce = 8 / kRuns;
  const Span at[kRuns] = {a.run(0), a.run(1)};
  gpu::await_previous_kernel();
  if (at[0].row >= a.y.rows) return;
  Run<8> sums[kRuns];
  for (int first = 0; first < a.top_k; first += kAtOnce) {
    int chosen[kAtOnce];
    unrolled<kAtOnce>([&](int j) { chosen[j] = first + j < a.top_k ? a.rows.at(at[0].row, first + j) : kNone; });
    gpu::Vector<T> terms[kAtOnce * kRuns] = {};
    unrolled<kAtOnce * kRuns>([&](int n) {
      const int64_t row = chosen[n / kRuns], column = at[n % kRuns].column;
      if (row != kNone && column < a.y.columns)
        terms[n] = gpu::Vector<T>::load(a.x.data + row * a.x.row_stride + 2 * column);
    });
    unrolled<8 * kAtOnce * kRuns>([&](int n) { sums[n / 8 % kRuns][n % 8] += terms[n / 8][n % 8]; });
  }
  unrolled<kRuns>([&](int i) {
    if (at[i].column < a.y.columns)
      gpu::Vector<T>::of([&](int j) { return sums[i][j]; }).store(address_of<true>(a.y, at[i]));
  });
}

__global__ void __launch_bounds__(kThreads) sum_runs(const __grid_constant__ Sum a) {
  gpu::await_previous_kernel();
  for (int i = 0; i < kRuns && a.run(i).row < a.y.rows; ++i) {
    const Span at = a.run(i);
    Run<8> sums;
    for (int j = 0; j < a.top_k; ++j) {
      const int row = a.rows.at(at.row, j);
      if (row == kNone) continue;
      const Run<8> term = load_run<8, false>(a.x, {0, row, at.column, at.end});
      unrolled<8>([&](int n) { sums[n] += term[n]; });
    }
    store_run<8, false>(a.y, at, sums);
  }
}

Decision configure_combine(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<Combine>();
    const Matrix x = matrix_of({in.x}), y = matrix_of({call.outputs<Combine>().y});
    const Sum sum{x, y, {in.rows, x.rows}, static_cast<int>(in.rows.shape[1]), blocks_of(y.columns, 8 * kRuns)};
    const bool dense = x.dense_rows && y.dense_rows && y.columns % 8 == 0 && x.dtype != DType::float32;
    const auto packed = x.dtype == DType::bfloat16 ? sum_vectors<gpu::bf16> : sum_vectors<gpu::fp16>;
    gpu::launch(dense ? packed : sum_runs, flat_grid(y.rows * sum.lanes, /*starts_early=*/true), call, sum);
  }};
}

struct WeightGradients {
  gpu::Indices<2> rows, experts;
  int64_t top_k;
  gpu::Tensor<1> dprob;
  Matrix dy, bias;
  gpu::Tensor<2> result;
};

// `Lanes` take each choice: one, or with a bias a warp.
template <int Lanes>
__global__ void __launch_bounds__(kThreads) find_weight_gradients(const __grid_constant__ WeightGradients a) {
  const int64_t choice = thread_index() / Lanes;
  gpu::await_previous_kernel();
  if (choice >= a.rows.end) return;
  const int64_t token = choice / a.top_k, j = choice % a.top_k;
  const int row = a.rows.at(token, j), expert = Lanes > 1 && row != kNone ? a.experts.at(token, j) : kNone;
  float sum = 0;
  for (int64_t column = threadIdx.x % Lanes * 8; expert != kNone && column < a.dy.columns; column += Lanes * 8) {
    const Run<8> dy = load_run<8, false>(a.dy, {0, token, column, a.dy.columns});
    const Run<8> bias = load_run<8, false>(a.bias, {0, expert, column, a.dy.columns});
    unrolled<8>([&](int i) { sum += dy[i] * bias[i]; });
  }
  sum = gpu::lane_sum<Lanes>(sum) + (row != kNone ? a.dprob.at(row) : 0);
  if (threadIdx.x % Lanes == 0) a.result.store(a.result.offset(token, j), sum);
}

Decision configure_route_backward(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<RouteBackward>();
    const auto out = call.outputs<RouteBackward>();
    const Matrix dy = matrix_of({in.d_y}), bias = matrix_of({in.bias});
    const int64_t rows = in.d_prob.shape[0];
    gpu::launch(bias ? find_weight_gradients<32> : find_weight_gradients<1>,
                flat_grid(bias ? 32 * rows : rows, /*starts_early=*/true), call,
                WeightGradients{{in.rows, rows},
                                {in.topk_indices, bias.rows},
                                in.rows.shape[1],
                                gpu::Tensor<1>(in.d_prob),
                                dy,
                                bias,
                                gpu::Tensor<2>(out.d_topk_weights)});
    if (bias) launch_expert_sums(dy, in.offsets, in.tokens, in.prob, out.d_bias, call);
  }};
}

}  // namespace

Kernel combine_kernel() { return {.name = "combine", .chain = {Combine::kName}, .configure = configure_combine}; }

Kernel route_backward_kernel() {
  return {.name = "route_backward", .chain = {RouteBackward::kName}, .configure = configure_route_backward};
}

}  // namespace verglas::moe
