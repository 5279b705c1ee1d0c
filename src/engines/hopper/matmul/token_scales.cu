// Rearranges the `fp8_block` scales of x by tile and k-tile, ahead of the GEMM. In x's own layout a k-tile's scales are
// a column. Reading it would take a cache line for each token, on the path to shared memory that already bounds the
// GEMM.
#include "device/launch.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/tile_queue.cuh"

namespace verglas::hopper::gemm {
namespace {

constexpr int kKTilesAtOnce = 8;

__global__ void __launch_bounds__(32 * kKTilesAtOnce)
    arrange_scales(const __grid_constant__ Arguments args, int k_tiles) {
  gpu::await_previous_kernel();
  const int shift = args.cluster - 1, quad = threadIdx.x / kKTilesAtOnce;
  const WorkTile tile = share_of(args.schedule.forward_tile({blockIdx.x >> shift, 0}), args.cluster, blockIdx.x & shift,
                                 KTileScales::kUnit);
  if (!tile.has_mainloop) return;
  int rows[4];
  unrolled<4>([&](int i) {
    const int row = KTileScales::row_of(quad, i);
    rows[i] = row < tile.rows ? tile.begin + row : gpu::Indices<1>::kNone;
  });
  if (args.tokens) args.tokens.fetch(rows, 0);
  const int64_t* strides = args.x.scale_strides;
#pragma unroll 4
  for (int k_tile = threadIdx.x % kKTilesAtOnce; k_tile < k_tiles; k_tile += kKTilesAtOnce) {
    const auto scale = [&](int row) {
      const std::byte* at = args.x.scales + row * strides[1] + k_tile * strides[2];
      return args.tokens.is_valid(row) ? __ldg(reinterpret_cast<const float*>(at)) : 0;
    };
    args.x_scales[int64_t{blockIdx.x} * k_tiles + k_tile].of_quad[quad] = {scale(rows[0]), scale(rows[1]),
                                                                           scale(rows[2]), scale(rows[3])};
  }
}

}  // namespace

void launch_token_scales(const Arguments& args, const Call& call) {
  const dim3 blocks(args.schedule.most_row_tiles() * args.cluster);
  gpu::launch(arrange_scales, {.blocks = blocks, .threads = 32 * kKTilesAtOnce, .starts_early = true}, call, args,
              static_cast<int>(blocks_of(args.x.columns, KTileScales::kTileK)));
}

}  // namespace verglas::hopper::gemm
