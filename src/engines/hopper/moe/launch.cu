#include <cmath>

#include "device/launch.cuh"
#include "engines/hopper/moe/shared.cuh"

namespace verglas::hopper::few_tokens {
namespace {

// The system takes 1 KB for each block. Two kernels share a multiprocessor only if they ask it for the same division
// into shared memory and L1 cache, so both passes have one size.
constexpr int kWholeBytes = 227 * 1024, kHalfBytes = 113 * 1024;
// In k-tiles for each warp, with one block on each multiprocessor.
constexpr int kLongPass = 24;

int strip_width(const Params& pass) { return pass.is_gated() ? kWarpRows / 2 : kWarpRows; }
int k_tiles_of(const Params& pass) { return static_cast<int>(blocks_of(gemm::row_bytes(pass.w), kTileBytes)); }

// In whole k-tiles.
int staged_values(const Params& pass) {
  return k_tiles_of(pass) * kTileBytes * 8 / (pass.w.is_scaled() ? bits_in(pass.w.encoding.data) : 16);
}

// A staged row is its values, and then their scales. Two rows start 64 bytes apart in the banks.
int pitch_of(const Params& pass) {
  const int scale_bytes = pass.quantizes_x ? 4 * k_tiles_of(pass) : 0;
  return 2 * staged_values(pass) + (scale_bytes + 63) / 128 * 128 + 64;
}

int rows_that_fit(const Params& pass, int shared_bytes) {
  return std::min((shared_bytes - static_cast<int>(sizeof(Shared))) / pitch_of(pass), kMostStagedRows);
}

// A split shares out few strips among more warps, but each of them then has an epilogue.
int best_group_size(const Partition& p, double likely_row_tiles) {
  constexpr double kEpilogueInKTiles = 0.5;
  const double strips = std::ceil(likely_row_tiles * p.strips / p.blocks);
  const auto time = [&](int size) {
    return std::ceil(strips * size / kWarps) * (static_cast<double>(blocks_of(p.k_tiles, size)) + kEpilogueInKTiles);
  };
  int best = 1;
  for (int size = 2; size <= std::min(kWarps, p.k_tiles); size *= 2) best = time(size) < time(best) ? size : best;
  return best;
}

}  // namespace

std::string partition(Passes& passes, int processors) {
  const Layer& layer = passes[0].layer;
  const int64_t choices = int64_t{layer.tokens} * layer.top_k, experts = passes[0].w.batch;
  const auto fewest_rows = [&](int bytes) {
    return std::min(rows_that_fit(passes[0], bytes), rows_that_fit(passes[1], bytes));
  };
  // An expert's weights are read once for each of its row tiles.
  if (fewest_rows(kWholeBytes) < std::min<int64_t>({layer.tokens, 2 * blocks_of(choices, experts), kMostTokens}))
    return "the rows of x for one expert do not fit in shared memory";
  const int shared_bytes = fewest_rows(kHalfBytes) >= std::min(layer.tokens, kMostTokens) ? kHalfBytes : kWholeBytes;
  const double likely_row_tiles = experts * (1 - std::pow(1 - 1.0 / experts, choices));
  // In a long pass, a second block hides more latency than an early start of the next pass would.
  const double k_tiles_each =
      likely_row_tiles * passes[0].w.rows / kWarpRows * k_tiles_of(passes[0]) / (processors * kWarps);
  const int blocks = processors * (shared_bytes == kHalfBytes && k_tiles_each > kLongPass ? 2 : 1);
  for (Params& pass : passes) {
    Partition& p = pass.partition;
    p = {.blocks = blocks,
         .shared_bytes = shared_bytes,
         .strips = static_cast<int>(blocks_of(pass.y.columns, strip_width(pass))),
         .k_tiles = k_tiles_of(pass),
         .staged_rows = rows_that_fit(pass, shared_bytes),
         .pitch = pitch_of(pass)};
    p.token_shift = static_cast<int>(std::bit_width<unsigned>(std::min(p.staged_rows, kMostTokens))) - 1;
    p.group_size = best_group_size(p, likely_row_tiles);
    p.by_blocks = gpu::FastDivisor(blocks), p.by_strips = gpu::FastDivisor(p.strips);
    p.by_chunks = gpu::FastDivisor(blocks_of(staged_values(pass), 32 * 8));
    p.groups = kWarps / p.group_size;
  }
  return {};
}

void launch(Params params, const Call& call) {
  const GluLayout layout = params.options.layout;
  params.strip = {.width = strip_width(params), .distance = kWarpRows / 2};
  if (params.is_gated()) {
    params.strip.spread = layout == GluLayout::halves ? 0 : layout == GluLayout::interleaved ? ~0 : ~31;
    params.strip.distance = static_cast<int>(params.options.value_distance(params.y.columns));
  }
  params.scale_steps = gemm::ScaleSteps::of(params.w, params.x.dtype);
  params.row_bytes = static_cast<int>(gemm::row_bytes(params.w));
  const gpu::Grid grid{.blocks = dim3(params.partition.blocks),
                       .threads = kThreads,
                       .shared_bytes = params.partition.shared_bytes,
                       .starts_early = true};
  const auto kernel = params.x.dtype == DType::bfloat16 ? kernel_for<gpu::bf16> : kernel_for<gpu::fp16>;
  gpu::launch(kernel(params), grid, call, params);
}

}  // namespace verglas::hopper::few_tokens
