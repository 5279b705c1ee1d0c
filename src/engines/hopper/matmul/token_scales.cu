// Arranges the `fp8_block` scales of x by tile and step. In x a step's scales are a column, and to read one takes a
// cache line for each token, through the path to shared memory that bounds the product.
#include "device/launch.cuh"
#include "engines/hopper/matmul/jobs.cuh"
#include "engines/hopper/matmul/launch.h"

namespace verglas::hopper::gemm {
namespace {

constexpr int kStepsAtOnce = 8;

__global__ void __launch_bounds__(32 * kStepsAtOnce) arrange_scales(const __grid_constant__ Arguments args, int steps) {
  gpu::await_previous_kernel();
  const int shift = args.cluster - 1, quad = threadIdx.x / kStepsAtOnce;
  const Job job = share_of(args.schedule.forward_tile({blockIdx.x >> shift, 0}), args.cluster, blockIdx.x & shift,
                           StepScales::kUnit);
  if (!job.has_sums) return;
  // The rows of wgmma's sums that the quad holds, in two slabs.
  int rows[4];
  unrolled<4>([&](int i) {
    const int row = i / 2 * 64 + quad / 8 * 16 + i % 2 * 8 + quad % 8;
    rows[i] = row < job.rows ? job.begin + row : gpu::Indices<1>::kNone;
  });
  if (args.tokens) args.tokens.fetch(rows, 0);
  const int64_t* strides = args.x.scale_strides;
#pragma unroll 4
  for (int step = threadIdx.x % kStepsAtOnce; step < steps; step += kStepsAtOnce) {
    const auto scale = [&](int row) {
      const std::byte* at = args.x.scales + row * strides[1] + step * strides[2];
      return args.tokens.is_valid(row) ? __ldg(reinterpret_cast<const float*>(at)) : 0;
    };
    args.x_scales[int64_t{blockIdx.x} * steps + step].of_quad[quad] = {scale(rows[0]), scale(rows[1]), scale(rows[2]),
                                                                       scale(rows[3])};
  }
}

}  // namespace

void launch_token_scales(const Arguments& args, const Call& call) {
  const dim3 blocks(args.schedule.most_row_tiles() * args.cluster);
  gpu::launch(arrange_scales, {.blocks = blocks, .threads = 32 * kStepsAtOnce, .starts_early = true}, call, args,
              static_cast<int>(blocks_of(args.x.columns, StepScales::kDepth)));
}

}  // namespace verglas::hopper::gemm
