#include "device/launch.cuh"
#include "device/sum_parts.h"
#include "device/tensor.cuh"

namespace verglas::gpu {
namespace {

constexpr int kMostWarps = 32, kLoadsInFlight = 8;

struct Result {
  Tensor<2> tensor;
  int64_t first_column, columns, first_axis;
};

// A lane has a column, and the warps share the parts.
__global__ void sum_columns(const float* parts, int64_t count, int64_t columns, std::array<Result, 3> results) {
  __shared__ float sums[kMostWarps][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  const int64_t column = int64_t{blockIdx.x} * 32 + lane;
  float sum = 0;
  await_previous_kernel();
  for (int64_t first = warp; column < columns && first < count; first += kLoadsInFlight * warps) {
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t part = first + i * warps;
      sum += part < count ? parts[part * columns + column] : 0;
    }
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp != 0) return;
  for (int other = 1; other < warps; ++other) sum += sums[other][lane];
#pragma unroll
  for (const Result& result : results) {
    const int64_t i = column - result.first_column;
    if (i < 0 || i >= result.columns) continue;
    result.tensor.store(result.tensor.offset(i % result.first_axis, i / result.first_axis), sum);
  }
}

}  // namespace

void sum_parts(const Call& call, const float* parts, int64_t count, int64_t columns,
               const std::array<TensorView, 3>& results) {
  std::array<Result, 3> targets{};
  int64_t used = 0;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i]) continue;
    targets[i] = {Tensor<2>(results[i]), used, results[i].elements(), results[i].shape[0]};
    used += results[i].elements();
  }
  const auto warps = static_cast<int>(std::clamp<int64_t>(ceil_div(count, kLoadsInFlight), 1, kMostWarps));
  launch(sum_columns, {.blocks = dim3(ceil_div(used, 32)), .threads = 32 * warps, .starts_early = true}, call, parts,
         count, columns, targets);
}

}  // namespace verglas::gpu
