// The `cuda` engine's matmul kernel. It needs 99 KB, which every supported GPU has, and the larger ones hold two
// blocks, so that one's epilogue hides under the other's products.
#include "device/launch.cuh"
#include "engines/cuda/matmul/kernel.cuh"

namespace verglas::cuda_engine::gemm {
namespace {

/// The usual forms have operands that are copied as they are. Each is a kernel of its own, since their loops want the
/// registers for different things.
enum class Form { rows, transposed, any };

template <Form F>
using RecipesOf =
    std::conditional_t<F == Form::rows, Recipes<kPlain, kSwiglu, kSwigluForTraining>,
                       std::conditional_t<F == Form::transposed, Recipes<kPlain, kSwigluBackward>, Recipes<>>>;

/// An expert's last tile is often nearly empty. All four warps then share its first half. The transposed form has
/// no registers for that.
template <Form F>
__device__ bool is_short(const Tile& tile) {
  return F == Form::rows && tile.rows <= kSide;
}

template <Form F>
__device__ __forceinline__ void accumulate(Sums& sums, Ring& ring, const Arguments& args, const Tile& tile) {
  const Method& method = args.method;
  const Panel a(method.a, tile, tile.begin, tile.begin + kSide, tile.begin + tile.rows);
  const Panel b(method.b, tile, half_start<kTile>(args.epilogue, tile.column_tile, 0),
                half_start<kTile>(args.epilogue, tile.column_tile, 1), method.b.m.rows);
  if constexpr (F != Form::any) {
    with_half_type(method.dtype, [&]<class T>(T) VERGLAS_INLINED {
      if (is_short<F>(tile)) {
        accumulate_copies<T, false, false, kSide / 2>(sums, ring, a, b, tile);
      } else if (F == Form::rows) {
        accumulate_copies<T, false, false>(sums, ring, a, b, tile);
      } else if (method.a.loading == Loading::rows) {
        accumulate_copies<T, false, true>(sums, ring, a, b, tile);
      } else {
        accumulate_copies<T, true, true>(sums, ring, a, b, tile);
      }
    });
  } else {
    accumulate_any(sums, ring, a, b, method, tile);
  }
}

__device__ __forceinline__ void stage(Sums& sums, const StagedRows<kTile>& staged, const RowFactors<kTile>& factors,
                                      const Arguments& args, const Tile& tile, bool is_short) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = lane % 4 * 2;
  // The unused sums of a short tile go to the rows that it lacks.
  const int first_row = warp / 2 * (is_short ? kSide / 2 : kSide) + lane / 4, gap = is_short ? kSide / 2 : 0;
  const auto row = [&](int m) { return first_row + 8 * m + m / 4 * gap; };
  if (args.linear.changes(tile)) {
    const int64_t first = half_start<kTile>(args.epilogue, tile.column_tile, warp % 2) + column;
    unrolled<16>([&](int n) {
      const float bias = args.linear.bias(tile, first + n / 2 * 8 + n % 2);
      unrolled<8>([&](int m) {
        float& sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
        sum = fmaf(factors.scale[row(m)], sum, factors.bias[row(m)] * bias);
      });
    });
  }
  const auto for_each_pair = [&](auto put) {
    unrolled<64>([&](int n) {
      const int m = n / 8, j = n % 8;
      const float* pair = sums[m / 2][j] + m % 2 * 2;
      put(staged.memory + staged.offset(row(m), warp % 2 * kSide + 8 * j + column), pair[0], pair[1]);
    });
  };
  if (staged.dtype == DType::float32) {
    return for_each_pair([](std::byte* to, float x, float y) { *reinterpret_cast<float2*>(to) = {x, y}; });
  }
  with_half_type(staged.dtype, [&]<class T>(T) {
    for_each_pair([](std::byte* to, float x, float y) { *reinterpret_cast<uint32_t*>(to) = gpu::pack<T>(x, y); });
  });
}

template <Form F>
__global__ void __launch_bounds__(kThreads) multiply_tiles(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  constexpr int kRowsAtOnce = 32;
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const uint32_t row_tiles = args.schedule.row_tiles();
  if (blockIdx.x >= row_tiles * args.schedule.column_tiles()) return;
  Tile tile = args.schedule.at(blockIdx.x, row_tiles);
  const StagedRows<kTile> staged{shared.ring.a(0), args.epilogue.dtype};
  if (tile.has_sums) {
    shared.factors.prob[threadIdx.x] = glu_prob(args.epilogue, tile, threadIdx.x);
    if (args.linear.changes(tile)) args.linear.find_factors(shared.factors, tile, threadIdx.x);
    if (threadIdx.x == 0) shared.tile = tile;
    Sums sums = {};
    accumulate<F>(sums, shared.ring, args, tile);
    __syncthreads();
    tile = shared.tile;
    stage(sums, staged, shared.factors, args, tile, is_short<F>(tile));
    __syncthreads();
  }
  RecipesOf<F>::dispatch(args.epilogue, [&]<class Recipe>(const Epilogue& e, Recipe) VERGLAS_INLINED {
    TileFinisher<kTile, kThreads, kRowsAtOnce, F != Form::any, Recipe> finisher(e, tile, threadIdx.x);
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += kRowsAtOnce) {
      finisher.finish(StagedRows<kTile>{staged.memory, e.dtype}.from(row), row, shared.factors.prob);
    }
  });
}

}  // namespace

void launch_tiles(const Arguments& args, bool is_usual, const Call& call) {
  const auto usual =
      args.method.b.loading == Loading::rows ? multiply_tiles<Form::rows> : multiply_tiles<Form::transposed>;
  gpu::launch(is_usual ? usual : multiply_tiles<Form::any>,
              {dim3(args.schedule.most_tiles()), kThreads, sizeof(Shared)}, call, args);
}

}  // namespace verglas::cuda_engine::gemm
