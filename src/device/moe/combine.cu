// From rows back to tokens: the results, and the gradients of the routing weights.
#include "device/indices.cuh"
#include "device/launch.cuh"
#include "device/matmul/kernels.h"
#include "device/matmul/run.cuh"
#include "device/moe/kernels.h"
#include "device/pack.cuh"
#include "verglas/ops/route.h"

namespace verglas::moe {
namespace {

using namespace matmul;

constexpr int kThreads = 256, kNone = gpu::Indices<2>::kNone;

gpu::Grid grid_for(int64_t threads) {
  return {.blocks = dim3(blocks_of(threads, kThreads)), .threads = kThreads, .starts_early = true};
}

__device__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread sums eight columns for one token. `Half` is the 16-bit type of dense rows, or void for any others.
template <class Half>
__global__ void __launch_bounds__(kThreads) sum_choices(Matrix x, gpu::Indices<2> rows, int top_k, Matrix y) {
  constexpr bool kDense = !std::is_void_v<Half>;
  constexpr int kAtOnce = kDense ? 4 : 1;
  if constexpr (kDense) x.dtype = y.dtype = std::is_same_v<Half, gpu::bf16> ? DType::bfloat16 : DType::float16;
  const int64_t runs = blocks_of(y.columns, 8);
  const Span at{0, thread_index() / runs, thread_index() % runs * 8, y.columns};
  gpu::await_previous_kernel();
  if (at.row >= y.rows) return;
  Run<8> sums;
  for (int first = 0; first < top_k; first += kAtOnce) {
    int chosen[kAtOnce];
    unrolled<kAtOnce>([&](int j) { chosen[j] = first + j < top_k ? rows.at(at.row, first + j) : kNone; });
    if constexpr (kDense) {
      gpu::Pack<Half> terms[kAtOnce] = {};
      unrolled<kAtOnce>([&](int j) {
        if (chosen[j] != kNone) terms[j] = gpu::Pack<Half>::load(x.data + chosen[j] * x.row_stride + 2 * at.column);
      });
      unrolled<8 * kAtOnce>([&](int n) { sums[n % 8] += terms[n / 8][n % 8]; });
    } else if (chosen[0] != kNone) {
      const Run<8> term = load_run<8, false>(x, {0, chosen[0], at.column, at.end});
      unrolled<8>([&](int i) { sums[i] += term[i]; });
    }
  }
  store_run<8, kDense>(y, at, sums);
}

Decision configure_combine(const Problem& /*problem*/) {
  return Launch{[](const Call& call) {
    const auto in = call.inputs<Combine>();
    const Matrix x = matrix_of({in.x}), y = matrix_of({call.outputs<Combine>().y});
    const bool dense = x.dense_rows && y.dense_rows && y.columns % 8 == 0 && x.dtype != DType::float32;
    gpu::launch(!dense                       ? sum_choices<void>
                : x.dtype == DType::bfloat16 ? sum_choices<gpu::bf16>
                                             : sum_choices<gpu::fp16>,
                grid_for(y.rows * blocks_of(y.columns, 8)), call, x, gpu::Indices<2>(in.rows, x.rows),
                static_cast<int>(in.rows.shape[1]), y);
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
    const Matrix dy = matrix_of({in.dy}), bias = matrix_of({in.bias});
    const int64_t rows = in.dprob.shape[0];
    gpu::launch(bias ? find_weight_gradients<32> : find_weight_gradients<1>, grid_for(bias ? 32 * rows : rows), call,
                WeightGradients{{in.rows, rows},
                                {in.topk_indices, bias.rows},
                                in.rows.shape[1],
                                gpu::Tensor<1>(in.dprob),
                                dy,
                                bias,
                                gpu::Tensor<2>(out.d_topk_weights)});
    if (bias) launch_expert_sums(dy, in.offsets, in.tokens, in.prob, out.dbias, call);
  }};
}

}  // namespace

Kernel combine_kernel() { return {.name = "combine", .chain = {Combine::kName}, .configure = configure_combine}; }

Kernel route_backward_kernel() {
  return {.name = "route_backward", .chain = {RouteBackward::kName}, .configure = configure_route_backward};
}

}  // namespace verglas::moe
