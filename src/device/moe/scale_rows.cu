// A factor for each row, and each row's dot product with another, in one pass.
#include "device/flat_grid.cuh"
#include "device/indices.cuh"
#include "device/matmul/run.cuh"
#include "device/moe/kernels.h"
#include "verglas/ops/route.h"

namespace verglas::moe {
namespace {

using namespace matmul;

struct Params {
  Matrix x, other, y;
  gpu::Indices<1> other_rows;
  gpu::Tensor<1> scale, dots;
};

// A warp takes a row.
template <bool Dense>
__global__ void __launch_bounds__(gpu::kFlatThreads) scale_rows(const __grid_constant__ Params a) {
  constexpr int kRun = 8, kNone = gpu::Indices<1>::kNone;
  const int64_t row = gpu::thread_index() / 32;
  if (row >= a.x.rows) return;
  const int64_t other_row = !a.other ? kNone : a.other_rows ? a.other_rows.at(row) : row;
  const float scale = a.scale ? a.scale.at(row) : 1;
  float dot = 0;
#pragma unroll 1
  for (int64_t column = threadIdx.x % 32 * kRun; column < a.x.columns; column += 32 * kRun) {
    const Span at{0, row, column, a.x.columns};
    Run<kRun> x = load_run<kRun, Dense>(a.x, at);
    if (other_row != kNone) {
      const Run<kRun> other = load_run<kRun, Dense>(a.other, {0, other_row, column, at.end});
      unrolled<kRun>([&](int i) { dot = fmaf(x[i], other[i], dot); });
    }
    unrolled<kRun>([&](int i) { x[i] *= scale; });
    if (a.y) store_run<kRun, Dense>(a.y, at, x);
  }
  dot = gpu::lane_sum(dot);
  if (a.dots && threadIdx.x % 32 == 0) a.dots.store(a.dots.offset(row), dot);
}

void run(const Call& call) {
  const auto in = call.inputs<ScaleRows>();
  const auto out = call.outputs<ScaleRows>();
  const Matrix x = matrix_of({in.x}), other = matrix_of({in.other}), y = matrix_of({out.y});
  const bool dense = x.columns % 8 == 0 && x.dense_rows && (!other || other.dense_rows) && (!y || y.dense_rows);
  gpu::launch(dense ? scale_rows<true> : scale_rows<false>, gpu::flat_grid(32 * x.rows), call,
              Params{x, other, y, {in.other_rows, other.rows}, gpu::Tensor<1>(in.scale), gpu::Tensor<1>(out.dots)});
}

}  // namespace

Kernel scale_rows_kernel() {
  return {.name = "scale_rows", .chain = {ScaleRows::kName}, .configure = [](const Problem&) { return Launch{run}; }};
}

}  // namespace verglas::moe
