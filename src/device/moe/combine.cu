// From rows back to tokens: the results, and the gradients of the routing weights.
#include "device/flat_grid.cuh"
#include "device/indices.cuh"
#include "device/matmul/kernels.h"
#include "device/matmul/run.cuh"
#include "device/moe/kernels.h"
#include "device/moe/row_sum.cuh"
#include "verglas/ops/route.h"

namespace verglas::moe {
namespace {

using namespace matmul;
using gpu::flat_grid, gpu::thread_index;

constexpr int kThreads = gpu::kFlatThreads, kNone = gpu::Indices<2>::kNone;

// A warp sums `runs` times `kWarpColumns` for one token.
struct Sum {
  Matrix x, y;
  gpu::Indices<2> rows;
  int top_k, runs;
  /// For each token.
  int64_t warps;

  __device__ Span run() const {
    const int64_t warp = thread_index() / 32, token = warp / warps;
    return {0, token, (warp - token * warps) * runs * kWarpColumns + threadIdx.x % 32 * 8, y.columns};
  }
};

// For dense rows of 16-bit values, and up to 32 of them for each token. Lane j reads the index of the j-th.
template <class T, int Runs>
__global__ void __launch_bounds__(kThreads) sum_vectors(const __grid_constant__ Sum a) {
  const Span at = a.run();
  const int lane = threadIdx.x % 32;
  gpu::await_previous_kernel();
  if (at.row >= a.y.rows) return;
  const int own = lane < a.top_k ? a.rows.at(at.row, lane) : kNone;
  // Streaming loads leave the rows that the GEMM wrote last in the L2 cache until they are read.
  sum_rows<T, Runs>(
      a.x, a.y, at, a.top_k, [&](int j) { return __shfl_sync(gpu::kAllLanes, own, j); },
      [](const uint4* x) { return __ldcs(x); });
}

template <class T>
auto vector_kernel(int runs) {
  return runs == 1 ? sum_vectors<T, 1> : runs == 2 ? sum_vectors<T, 2> : sum_vectors<T, 4>;
}

__global__ void __launch_bounds__(kThreads) sum_runs(const __grid_constant__ Sum a) {
  const Span at = a.run();
  gpu::await_previous_kernel();
  if (at.row >= a.y.rows) return;
  Run<8> sums;
  for (int j = 0; j < a.top_k; ++j) {
    const int row = a.rows.at(at.row, j);
    if (row == kNone) continue;
    const Run<8> term = load_run<8, false>(a.x, {0, row, at.column, at.end});
    unrolled<8>([&](int n) { sums[n] += term[n]; });
  }
  store_run<8, false>(a.y, at, sums);
}

Decision configure_combine(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<Combine>();
    launch_combine(matrix_of({in.x}), in.rows, call.outputs<Combine>().y, call);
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

void launch_combine(const Matrix& x, const TensorView& rows, const TensorView& sums, const Call& call) {
  const Matrix y = matrix_of({sums});
  const int top_k = static_cast<int>(rows.shape[1]);
  const bool dense = x.dense_rows && y.dense_rows && y.columns % 8 == 0 && x.dtype != DType::float32 && top_k <= 32;
  // With few rows for each token, a lane needs several runs to keep its loads in flight.
  const int runs = !dense || top_k > 4 ? 1 : top_k > 2 ? 2 : 4;
  const Sum sum{x, y, {rows, x.rows}, top_k, runs, blocks_of(y.columns, runs * kWarpColumns)};
  const auto packed = x.dtype == DType::bfloat16 ? vector_kernel<gpu::bf16>(runs) : vector_kernel<gpu::fp16>(runs);
  gpu::launch(dense ? packed : sum_runs, flat_grid(32 * y.rows * sum.warps, /*starts_early=*/true), call, sum);
}

Kernel combine_kernel() { return {.name = "combine", .chain = {Combine::kName}, .configure = configure_combine}; }

Kernel route_backward_kernel() {
  return {.name = "route_backward", .chain = {RouteBackward::kName}, .configure = configure_route_backward};
}

}  // namespace verglas::moe
