// The weight gradient of two `fp8_block` operands whose blocks run along tokens. Both are stored with tokens
// contiguous, so they are loaded as in a forward GEMM, from the expert's first token on. Unlike there, each row of both
// operands has a scale of its own, so adding a partial result takes two instructions for each accumulator.
#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/row_major_output.cuh"

namespace verglas::hopper::gemm {
namespace {

constexpr int kBlock = KTileScales::kTileK;

struct Fp8Wgrad : RowMajorLoads<128> {
  using Usual = EpilogueConfigs<kPlain>;
  static constexpr int kTokens = 128, kUnit = 128, kTileK = kBlock, kStages = 4;
  template <int Tokens>
  using TileOutput = RowMajorOutput<Tokens>;

  /// The scales of the rows and of the columns of the tile of dw.
  struct Extra {
    alignas(16) float x[kTokens], w[kColumns];
  };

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

  // As in `Fp8Blocks`, the two warpgroups alternate on the tensor cores, and only the scaling is done between two MMAs.
  template <int N, class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][64], StageIterator& stages, const Arguments& /*args*/,
                                                  const WorkTile& tile, int half) {
    const auto first = stages.first_stage();
    const uint32_t thread = gpu::opaque_thread_index();
    int previous = 0;
    stages.wait_until_full();
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const auto stage = first.plus_bytes(stages.index() * sizeof(stages.stage()));
      const float* of_rows = stages.extra().x + thread / 32 % 4 * 16 + thread % 32 / 4;
      const auto* of_columns = reinterpret_cast<const float4*>(stages.extra().w + 128 * half) + thread % 4;
      float4 held[kHeld];
      unrolled<2>([&](int slab) {
        float block[64];
        const auto x = stage.plus_bytes(2 * kHalfBytes + slab * 64 * 128), w = stage.plus_bytes(half * kHalfBytes);
        wgmma_fence();
        unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, x.plus_bytes(32 * i), w.plus_bytes(32 * i), i > 0); });
        wgmma_commit();
        const float rows[2] = {of_rows[64 * slab], of_rows[64 * slab + 8]};
        if (slab == 0) {
          unrolled<kHeld>([&](int j) { held[j] = of_columns[4 * j]; });
          stages.release(previous, k_tile > 0);
        } else {
          previous = stages.advance();
          if (k_tile + 1 < tile.k_tiles) stages.wait_until_full();
        }
        wgmma_wait<0>(block);
        unrolled<8>([&](int n) {
          const int j = slab == 0 ? n : 7 - n, later = slab == 0 ? j + kHeld : j - kHeld;
          const float4 four = held[j % kHeld];
          if (0 <= later && later < 8) held[j % kHeld] = of_columns[4 * later];
          const float columns[4] = {four.x, four.y, four.z, four.w};
          unrolled<8>([&](int i) {
            acc[slab][8 * j + i] += columns[i / 4 * 2 + i % 2] * (rows[i / 2 % 2] * block[8 * j + i]);
          });
        });
        fence_operand(acc[slab]);
      });
    }
    stages.release(previous);
  }

 private:
  // Registers hold this many of a lane's eight vectors of the columns' scales. Shared memory is slow while the tensor
  // cores read it, so the second slab goes through the columns backwards, and starts with those that are held.
  static constexpr int kHeld = 6;
};

constexpr int kSide = 32, kRowsAtOnce = 8;

// Transposes the scales, whose blocks are contiguous as `Quantize` stores them. Those of w are also permuted within
// each 16, so that the four columns that a lane has there are adjacent. A block that an offset divides cannot be
// multiplied whole, so its scales become NaN. Padded offsets divide none.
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
  const int row = is_w ? lane / 16 * 16 + lane / 2 % 2 * 8 + lane / 4 % 4 * 2 + lane % 2 : lane;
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
