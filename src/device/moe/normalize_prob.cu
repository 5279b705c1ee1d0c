// Moves a power of two from each expert's probabilities to its alpha.
#include <cub/block/block_reduce.cuh>

#include "device/launch.cuh"
#include "device/matmul/schedule.cuh"
#include "device/moe/kernels.h"
#include "ops/matmul/power_of_two.h"
#include "verglas/ops/matmul_backward.h"

namespace verglas::moe {
namespace {

constexpr int kThreads = 256;

struct Params {
  matmul::ExpertRows rows;
  gpu::Tensor<1> prob, alpha, by_row, by_expert;
};

// A block takes an expert, and one more block the rows past the last offset.
__global__ void __launch_bounds__(kThreads) normalize_prob(const __grid_constant__ Params a) {
  const int expert = blockIdx.x;
  const int64_t first = a.rows.begin(expert) + threadIdx.x;
  if (expert == a.rows.experts) {
    for (int64_t m = first; m < a.rows.rows; m += kThreads) a.by_row.store(a.by_row.offset(m), 0);
    return;
  }
  const int64_t end = a.rows.end(expert);
  float largest = 0;
  for (int64_t m = first; m < end; m += kThreads) largest = fmaxf(largest, fabsf(a.prob.at(m)));

  using Reduce = cub::BlockReduce<float, kThreads>;
  __shared__ Reduce::TempStorage scratch;
  __shared__ float power;
  largest = Reduce(scratch).Reduce(largest, [](float x, float y) { return fmaxf(x, y); });
  if (threadIdx.x == 0) {
    power = matmul::power_of_two_above(largest);
    a.by_expert.store(a.by_expert.offset(expert), power * (a.alpha ? a.alpha.at(expert) : 1));
  }
  __syncthreads();
  for (int64_t m = first; m < end; m += kThreads) a.by_row.store(a.by_row.offset(m), a.prob.at(m) / power);
}

void run(const Call& call) {
  using Vector = gpu::Tensor<1>;
  const auto in = call.inputs<NormalizeProb>();
  const auto out = call.outputs<NormalizeProb>();
  const matmul::ExpertRows rows(in.offsets, in.prob.shape[0]);
  gpu::launch(normalize_prob, {.blocks = dim3(rows.experts + 1), .threads = kThreads}, call,
              Params{rows, Vector(in.prob), Vector(in.alpha), Vector(out.by_row), Vector(out.by_expert)});
}

}  // namespace

Kernel normalize_prob_kernel() {
  return {.name = "normalize_prob", .chain = {NormalizeProb::kName}, .configure = [](const Problem&) {
            return Launch{run};
          }};
}

}  // namespace verglas::moe
