// The stages along tokens. A tile is transposed in shared memory, so that a run is 16 tokens of one feature.
#include "device/launch.cuh"
#include "device/matmul/schedule.cuh"
#include "device/matmul/stages.cuh"

namespace verglas::matmul {
namespace {

constexpr int kThreads = 256, kTokens = 128, kFeatures = 64;

// A warp reads four adjacent features at tokens that are 16 apart, so each group of 16 tokens permutes its features.
struct TokenTile {
  alignas(16) float values[kTokens][kFeatures];

  __device__ float& at(int token, int feature) { return values[token][feature ^ (token >> 4) << 2]; }
  __device__ uint4& four_at(int token, int feature) { return reinterpret_cast<uint4&>(at(token, feature)); }
};

struct Arguments {
  Epilogue e;
  /// The float tensors, as [tokens, features].
  Matrix input, output;
  const RowTile* blocks;
  int block_shift;
  uint32_t feature_tiles;
};

// Calls `visit(i, token, feature)` for this thread's runs of eight features.
template <class Visit>
__device__ __forceinline__ void for_each_row_run(Visit visit) {
  constexpr int kLanes = kFeatures / 8, kRows = kThreads / kLanes;
  unrolled<kTokens / kRows>([&](int i) { visit(i, i * kRows + threadIdx.x / kLanes, threadIdx.x % kLanes * 8); });
}

// Gathers the tokens of padded blocks. Padding reads the first run of x and drops it, so that no load waits for a
// branch.
template <bool Dense>
__device__ __forceinline__ void fill(TokenTile& tile, const Arguments& a, DType dtype, int64_t first_token,
                                     int64_t first_feature) {
  constexpr int kRuns = kTokens * kFeatures / kThreads / 8;
  Matrix input = a.input;
  input.dtype = dtype;
  Run<8> runs[kRuns];
  bool present[kRuns];
  for_each_row_run([&](int i, int token, int feature) {
    const int64_t padded = first_token + token;
    const RowTile block = a.blocks[min(padded, a.e.width - 1) >> a.block_shift];
    const int within = padded & ((1 << a.block_shift) - 1);
    present[i] = padded < a.e.width && within < block.rows && first_feature + feature < a.e.rows;
    runs[i] = load_run<8, Dense>(
        input, present[i] ? Span{0, block.begin + within, first_feature + feature, a.e.rows} : Span{});
  });
  for_each_row_run([&](int i, int token, int feature) {
    pack_run(DType::float32, runs[i],
             [&](int j, uint4 bits) { tile.four_at(token, feature + 4 * j) = present[i] ? bits : uint4{}; });
  });
}

template <bool Dense>
__device__ __forceinline__ void run_columns(TokenTile& tile, const Arguments& a, const Epilogue& e) {
  const bool gathers = !e.source.is_scaled(), stores_floats = e.copy || e.rotated;
  const int64_t first_token = int64_t{blockIdx.x / a.feature_tiles} * kTokens;
  const int64_t first_feature = int64_t{blockIdx.x % a.feature_tiles} * kFeatures;
  const int token = threadIdx.x % 8 * 16;
  Site<16> site(e, 0, first_token + token);
  if (gathers) {
    fill<Dense>(tile, a, e.dtype, first_token, first_feature);
    __syncthreads();
  }
#pragma unroll 1
  for (int feature = threadIdx.x / 8; feature < kFeatures; feature += kThreads / 8) {
    site.row = first_feature + feature;
    site.inside = site.row < e.rows && site.column < e.width;
    Run<16> x;
    if (gathers) {
      unrolled<16>([&](int i) { x[i] = (&tile.at(token, feature))[i * kFeatures]; });
    } else if (site.inside) {
      x = load_scaled_run<16, Dense>(e.source, site.span(e), e.source.norm(0));
    }
    if (e.hadamard != 0) {
      rotate(e, site.flips, x);
      round_run(e.dtype, x);
    }
    if (stores_floats) unrolled<16>([&](int i) { (&tile.at(token, feature))[i * kFeatures] = x[i]; });
    if (e.quantized) quantize<16, Dense>(e, site, x);
  }
  if (!stores_floats) return;
  __syncthreads();
  for_each_row_run([&](int /*i*/, int row, int feature) {
    const Span at{0, first_token + row, first_feature + feature, e.rows};
    if (at.row >= e.width || at.column >= at.end) return;
    store_run<8, Dense>(a.output, at,
                        unpack_run<8>(DType::float32, [&](int i) { return tile.four_at(row, feature + 4 * i); }));
  });
}

template <bool Dense, class Usual = Recipes<>>
__global__ void __launch_bounds__(kThreads, 4) stage_columns(const __grid_constant__ Arguments a) {
  __shared__ TokenTile tile;
  Usual::dispatch(a.e, [&](const Epilogue& e) VERGLAS_INLINED { run_columns<Dense>(tile, a, e); });
}

// Rows of whole blocks of 16 four-bit values are aligned to 8 bytes only, which is all that a run needs.
bool has_aligned_runs(const Matrix& q) {
  return !q || (q.column_stride == 1 &&
                (reinterpret_cast<intptr_t>(q.data) | q.row_stride) % (16 >> q.encoding.packing()) == 0);
}

using Usual = Recipes<Recipe{.hadamard = 16}, Recipe{.result = Format::nvfp4},
                      Recipe{.hadamard = 16, .result = Format::nvfp4}, Recipe{.result = Format::mxfp8}>;

}  // namespace

void launch_along_tokens(const Work& work, const RowTile* blocks, const Call& call) {
  const Stages& s = work.stages;
  const Arguments a{.e = Epilogue(work, nullptr),
                    .input = s.source.is_scaled() ? Matrix{} : transposed(s.source),
                    .output = transposed(s.copy ? s.copy : s.rotated),
                    .blocks = blocks,
                    .block_shift = std::countr_zero<unsigned>(work.padding),
                    .feature_tiles = static_cast<uint32_t>(blocks_of(s.rows, kFeatures))};
  const bool dense = s.rows % 8 == 0 && s.width % 16 == 0 && s.source.columns > 0 && is_dense(a.input) &&
                     is_dense(a.output) && has_aligned_runs(a.input ? s.quantized : s.source);
  gpu::launch(dense ? stage_columns<true, Usual> : stage_columns<false>,
              {dim3(blocks_of(s.width, kTokens) * a.feature_tiles), kThreads}, call, a);
}

}  // namespace verglas::matmul
