// The weight gradient of two `fp8_block` operands whose blocks run along tokens. Both are stored with tokens
// contiguous, so they are loaded as in a forward GEMM, from the expert's first token on.
#include "engines/hopper/matmul/fp8_row_scales.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {
namespace {

constexpr int kBlock = KTileScales::kTileK;

struct Fp8Wgrad : Fp8RowScales {
  using Usual = EpilogueConfigs<kPlain>;

  struct Scales {
    float4 x{}, w[2] = {};

    __device__ Scales(const Arguments& /*args*/, const WorkTile& /*tile*/) {}

    __device__ __forceinline__ void read(const Arguments& args, const WorkTile& tile, int k_tile) {
      const int64_t block = tile.k_begin / kBlock + k_tile;
      const auto load = [&](int operand, int64_t rows, int64_t first) {
        const float* scales = args.scales_by_block[operand] + block * scales_pitch(rows) + first;
        return __ldcg(reinterpret_cast<const float4*>(scales) + threadIdx.x % 32);
      };
      unrolled<2>([&](int half) { w[half] = load(0, args.w.rows, int64_t{tile.column_tile} * kColumns + 128 * half); });
      x = load(1, args.x.rows, tile.begin);
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/, const WorkTile& /*tile*/,
                                            int /*k_tile*/) const {
      reinterpret_cast<float4*>(extra.x)[threadIdx.x % 32] = x;
      unrolled<2>([&](int half) { reinterpret_cast<float4*>(extra.w)[32 * half + threadIdx.x % 32] = w[half]; });
    }
  };

  template <class Stage>
  __device__ static void load(const Loader& loader, int k_tile, Stage& stage, Barrier& full) {
    const int block = loader.tile().k_begin / kBlock + k_tile;
    loader.for_each_half(
        [&](int half, int row) { loader.load_shared_box(stage.w[half], {block * kBlock, row, 0, 0}, full); });
    loader.load_tokens(stage.x, block, full);
  }
};

constexpr int kSide = 32, kRowsAtOnce = 8;

// Transposes the scales, whose blocks are contiguous as `Quantize` stores them. Those of w are also permuted. A block
// that an offset divides cannot be multiplied whole, so its scales become NaN. Padded offsets divide none.
__global__ void __launch_bounds__(kSide* kRowsAtOnce)
    transpose_scales(const __grid_constant__ Arguments args, ExpertRows tokens) {
  __shared__ float square[kSide][kSide + 1];
  __shared__ uint32_t divided;
  const bool is_w = blockIdx.z == 0;
  const Matrix& m = is_w ? args.w : args.x;
  const int64_t blocks = blocks_of(m.columns, kBlock), first_block = int64_t{blockIdx.y} * kSide,
                first_row = int64_t{blockIdx.x} * kSide;
  const int lane = threadIdx.x % kSide, warp = threadIdx.x / kSide;
  if (threadIdx.x == 0) divided = 0;
  gpu::await_previous_kernel();
  if (first_row >= scales_pitch(m.rows)) return;
  __syncthreads();
  for (int expert = threadIdx.x; expert < tokens.experts; expert += blockDim.x) {
    const int64_t end = tokens.end(expert), block = end / kBlock - first_block;
    if (end % kBlock != 0 && end < m.columns && 0 <= block && block < kSide) atomicOr(&divided, 1U << block);
  }
  unrolled<kSide / kRowsAtOnce>([&](int i) {
    const int row = warp + i * kRowsAtOnce;
    const bool exists = first_row + row < m.rows && first_block + lane < blocks;
    square[row][lane] = exists ? m.scale(0, first_row + row, (first_block + lane) * kBlock) : 0;
  });
  __syncthreads();
  const int row = is_w ? RowScaling::column_at(lane) : lane;
  for (int block = warp; block < kSide && first_block + block < blocks; block += kRowsAtOnce) {
    args.scales_by_block[blockIdx.z][(first_block + block) * scales_pitch(m.rows) + first_row + lane] =
        (divided >> block & 1) != 0 ? float_of(kNanBits) : square[row][block];
  }
}

}  // namespace

void launch_scales_by_block(const Arguments& args, const Work& work, const Call& call) {
  const dim3 blocks(scales_pitch(std::max(args.w.rows, args.x.rows)) / kSide, blocks_of(args.x.columns, kBlock * kSide),
                    2);
  gpu::launch(transpose_scales, {.blocks = blocks, .threads = kSide * kRowsAtOnce, .starts_early = true}, call, args,
              ExpertRows(work.offsets, args.x.columns));
}

Variant fp8_wgrad() { return variant_of<Fp8Wgrad>("FP8 operands, summed over tokens"); }

}  // namespace verglas::hopper::gemm
