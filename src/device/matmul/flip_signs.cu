// The signs of a Hadamard transform, which its gradient applies last.
#include "device/flat_grid.cuh"
#include "device/matmul/flip_signs.h"
#include "device/matmul/run.cuh"
#include "verglas/ops/hadamard_backward.h"

namespace verglas::matmul {
namespace {

constexpr int kRun = 8;

struct Params {
  Matrix x, y;
  gpu::Tensor<1> signs;
  int size;
};

// A thread takes `kRun` adjacent elements. They divide `size`, which is a power of two and divides a row.
__global__ void __launch_bounds__(gpu::kFlatThreads) flip_signs(const __grid_constant__ Params a) {
  const int64_t first = gpu::thread_index() * kRun;
  const Span at{0, first / a.x.columns, first % a.x.columns, a.x.columns};
  if (at.row >= a.x.rows) return;
  Run<kRun> x = load_run<kRun, false>(a.x, at);
  unrolled<kRun>([&](int i) { x[i] = a.signs.at((at.column + i) & (a.size - 1)) < 0 ? -x[i] : x[i]; });
  store_run<kRun, false>(a.y, at, x);
}

void run(const Call& call) {
  const auto in = call.inputs<FlipSigns>();
  gpu::launch(flip_signs, gpu::flat_grid(in.x.elements() / kRun), call,
              Params{matrix_of({in.x}), matrix_of({call.outputs<FlipSigns>().y}), gpu::Tensor<1>(in.signs),
                     static_cast<int>(in.signs.shape[0])});
}

}  // namespace

Kernel flip_signs_kernel() {
  return {.name = "flip_signs", .chain = {FlipSigns::kName}, .configure = [](const Problem&) { return Launch{run}; }};
}

}  // namespace verglas::matmul
