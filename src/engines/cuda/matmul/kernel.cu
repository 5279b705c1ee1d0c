// The `cuda` engine's GEMM kernel: 128 x 128 tiles, mma.sync, and a cp.async pipeline. It needs 99 KB of shared memory,
// which every supported GPU has. Larger GPUs hold two blocks on an SM, so that one's epilogue overlaps the other's
// mainloop.
#include "device/launch.cuh"
#include "engines/cuda/matmul/kernel.cuh"

namespace verglas::cuda_engine::gemm {
namespace {

/// `rows` and `transposed` serve operands that are copied without conversion. Each form is a kernel of its own, because
/// their mainloops need the registers for different things.
enum class Form { rows, transposed, any };

template <Form F>
using ConfigsOf = std::conditional_t<
    F == Form::rows, EpilogueConfigs<kPlain, kSwiglu, kSwigluForTraining>,
    std::conditional_t<F == Form::transposed, EpilogueConfigs<kPlain, kSwigluBackward>, EpilogueConfigs<>>>;

/// An expert's last tile is often nearly empty. All four warps then share its first half. The transposed form has
/// no registers for that.
template <Form F>
__device__ bool is_short(const Tile& tile) {
  return F == Form::rows && tile.rows <= kSide;
}

template <Form F>
__device__ __forceinline__ void mainloop(Accumulators& acc, Pipeline& pipeline, const Arguments& args,
                                         const Tile& tile) {
  const Method& method = args.method;
  const Panel a(method.a, tile, tile.begin, tile.begin + kSide, tile.begin + tile.rows);
  const Panel b(method.b, tile, half_start<kTile>(args.epilogue, tile.column_tile, 0),
                half_start<kTile>(args.epilogue, tile.column_tile, 1), method.b.m.rows);
  if constexpr (F != Form::any) {
    with_half_type(method.dtype, [&]<class T>(T) VERGLAS_INLINED {
      if (is_short<F>(tile)) {
        mainloop_of_copies<T, false, false, kSide / 2>(acc, pipeline, a, b, tile);
      } else if (F == Form::rows) {
        mainloop_of_copies<T, false, false>(acc, pipeline, a, b, tile);
      } else if (method.a.loading == Loading::rows) {
        mainloop_of_copies<T, false, true>(acc, pipeline, a, b, tile);
      } else {
        mainloop_of_copies<T, true, true>(acc, pipeline, a, b, tile);
      }
    });
  } else {
    mainloop_of_any(acc, pipeline, a, b, method, tile);
  }
}

__device__ __forceinline__ void stage_accumulators(Accumulators& acc, const StagedRows<kTile>& staged,
                                                   const RowFactors<kTile>& factors, const Arguments& args,
                                                   const Tile& tile, bool is_short) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = lane % 4 * 2;
  // The unused accumulators of a short tile go to the rows that it lacks.
  const int first_row = warp / 2 * (is_short ? kSide / 2 : kSide) + lane / 4, gap = is_short ? kSide / 2 : 0;
  const auto row = [&](int m) { return first_row + 8 * m + m / 4 * gap; };
  if (args.linear.changes(tile)) {
    const int64_t first = half_start<kTile>(args.epilogue, tile.column_tile, warp % 2) + column;
    const bool scales_columns = args.linear.scales_columns();
    const float of_first = scales_columns ? args.linear.column_scale(tile.expert, 0) : 1;
    const float of_last = scales_columns ? args.linear.column_scale(tile.expert, args.method.b.m.rows - 1) : 1;
    unrolled<16>([&](int n) {
      const int64_t own = first + n / 2 * 8 + n % 2;
      const float bias = args.linear.bias(tile.expert, own),
                  scale = 2 * own < args.method.b.m.rows ? of_first : of_last;
      unrolled<8>([&](int m) {
        float& sum = acc[m / 2][n / 2][m % 2 * 2 + n % 2];
        sum = fmaf(factors.scale[row(m)], scale * sum, factors.bias[row(m)] * bias);
      });
    });
  }
  const auto for_each_pair = [&](auto put) {
    unrolled<64>([&](int n) {
      const int m = n / 8, j = n % 8;
      const float* pair = acc[m / 2][j] + m % 2 * 2;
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
  const StagedRows<kTile> staged{shared.pipeline.a(0), args.epilogue.dtype};
  if (tile.has_mainloop) {
    shared.factors.prob[threadIdx.x] = glu_prob(args.epilogue, tile, threadIdx.x);
    if (args.linear.changes(tile)) args.linear.find_factors(shared.factors, tile, threadIdx.x);
    if (threadIdx.x == 0) shared.tile = tile;
    Accumulators acc = {};
    mainloop<F>(acc, shared.pipeline, args, tile);
    __syncthreads();
    tile = shared.tile;
    stage_accumulators(acc, staged, shared.factors, args, tile, is_short<F>(tile));
    __syncthreads();
  }
  ConfigsOf<F>::dispatch(args.epilogue, [&]<class Known>(const Epilogue& e, Known) VERGLAS_INLINED {
    TileEpilogue<kTile, kThreads, kRowsAtOnce, F != Form::any, Known> tile_epilogue(e, tile, threadIdx.x);
#pragma unroll 1
    for (int row = 0; row < tile.rows; row += kRowsAtOnce) {
      tile_epilogue.finish(StagedRows<kTile>{staged.memory, e.dtype}.from(row), row, shared.factors.prob);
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
