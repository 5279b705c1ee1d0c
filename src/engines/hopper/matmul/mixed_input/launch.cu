#include <cmath>

#include "device/launch.cuh"
#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/mixed_input/shared.cuh"
#include "engines/hopper/matmul/weight_map.cuh"

namespace verglas::hopper::mixed_input {
namespace {

constexpr Tiling kTiling{kMostTokens, 8};
// The system takes 1 KB for each block. Two kernels share a multiprocessor only if they ask it for the same division
// into shared memory and L1 cache, so both passes of a layer have one size. Scales gain more from the cache than from a
// stage.
constexpr int kWholeBytes = 227 * 1024, kHalfBytes = 113 * 1024, kHalfBytesWithScales = 97 * 1024;

int64_t row_bytes(const Matrix& w) { return (w.columns >> w.encoding.packing()) * w.column_stride; }

Partition partition_with(const Params& params, int consumer_warps, int split_shift, int tile_tokens) {
  const Matrix& w = params.w;
  const bool is_alone = params.pass == Pass::alone;
  Partition p{.consumer_warps = consumer_warps,
              .token_warps = is_alone || params.quantizes_x ? kMostTokenWarps : 1,
              .split_shift = split_shift,
              .tile_rows = consumer_warps * kWarpRows >> split_shift,
              .tile_tokens = tile_tokens,
              .steps = static_cast<int>(blocks_of(row_bytes(w), kTileBytes << split_shift))};
  p.tile_width = params.is_gated() ? p.tile_rows / 2 : p.tile_rows;
  p.column_tiles = blocks_of(params.y.columns, p.tile_width);
  const int segments = w.is_scaled() ? 16 / bits_in(w.encoding.data) : 1;
  p.stage_bytes = p.weight_bytes() + (segments << split_shift) * tile_tokens * 128;
  p.shared_bytes = is_alone ? kWholeBytes : w.is_scaled() ? kHalfBytesWithScales : kHalfBytes;
  p.stages = std::min<int>((p.shared_bytes - sizeof(Shared)) / p.stage_bytes, kMostStages);
  return p;
}

// Splitting k gives more and shorter work tiles, which share out more evenly. But each has an epilogue.
Partition partition_of_layer(const Params& params, int64_t rows, int processors) {
  constexpr double kEpilogueInSteps = 1.5;
  const auto experts = static_cast<double>(params.w.batch);
  const double likely_row_tiles = experts * (1 - std::pow(1 - 1 / experts, rows));
  const auto time = [&](const Partition& p) {
    return std::ceil(likely_row_tiles * p.column_tiles / processors) * (p.steps + kEpilogueInSteps);
  };
  const Partition whole = partition_with(params, 8, 0, kMostLayerTokens),
                  split = partition_with(params, 8, 1, kMostLayerTokens);
  return time(split) < time(whole) ? split : whole;
}

ScaleSteps scale_steps_of(const Matrix& w, DType tokens) {
  const auto stride = static_cast<uint32_t>(w.scale_strides[w.swizzled ? 3 : 2]);
  return {.stride = stride,
          .jump = w.swizzled ? static_cast<uint32_t>(w.scale_strides[2]) - 4 * stride : 0,
          .shift = w.encoding.block_shift - 4U,
          .last_part = static_cast<uint32_t>((w.columns - 1) / 32),
          .bytes = gemm::scale_bytes(w.encoding),
          .is_usual = w.encoding.scale == usual_scale(gemm::unpacking_of(w), tokens == DType::bfloat16)};
}

}  // namespace

std::string why_unfit(const Matrix& x, const Matrix& w) {
  if (x.dtype != DType::bfloat16 && x.dtype != DType::float16) return "it takes x in 16 bits";
  if (!x.dense_rows || x.row_stride < 0 || x.row_stride > UINT32_MAX || !gemm::is_mappable(w))
    return "it needs rows of x and w that are contiguous and aligned to 16 bytes";
  if (w.columns % (w.encoding.packing() == 0 ? 8 : 32) != 0)
    return "it needs K to be a multiple of 8, or of 32 at 4 bits";
  if (w.rows == 0 || w.columns == 0 || std::max(w.rows, w.columns) >= 1 << 22) return "it needs N and K from 1 to 2^22";
  return !w.is_scaled() || gemm::has_loadable_scales(w) ? "" : "it needs the scales of 32 weights in one aligned word";
}

Partition partition_of(const Params& params, int64_t rows, int processors) {
  const bool is_alone = params.pass == Pass::alone;
  Partition p = is_alone ? partition_with(params, 16, 0, kMostTokens) : partition_of_layer(params, rows, processors);
  const int64_t most_tiles = Tiling{p.tile_tokens, 8}.bound(rows, params.w.batch) * p.column_tiles;
  p.blocks = std::min<int64_t>(most_tiles, is_alone ? processors : 2 * processors);
  p.row_stride = p.blocks / p.column_tiles, p.column_stride = p.blocks % p.column_tiles;
  return p;
}

void launch(Params params, const Call& call) {
  const Partition& p = params.partition;
  const Matrix& w = params.w;
  const auto value_distance = [&](int64_t width) {
    return static_cast<int>(params.is_gated() ? params.options.value_distance(width) : 2);
  };
  const GluLayout layout = params.options.layout;
  const bool has_halves = params.is_gated() && layout == GluLayout::halves;
  params.pairs = {.distance = value_distance(params.y.columns),
                  .staged_distance = value_distance(p.tile_width),
                  .spread = !params.is_gated() || has_halves   ? 0
                            : layout == GluLayout::interleaved ? ~0
                                                               : ~31,
                  .second_half = has_halves ? static_cast<int>(params.y.columns) : p.tile_rows / 2};
  if (w.is_scaled()) params.scale_steps = scale_steps_of(w, params.x.dtype);
  const gpu::DeviceGuard guard(call.device());
  params.w_map = gemm::map_of_weights(w, p.tile_rows / 2);

  const gpu::Grid grid{.blocks = dim3(p.blocks),
                       .threads = 32 * (p.consumer_warps + 1 + p.token_warps),
                       .shared_bytes = p.shared_bytes,
                       .starts_early = true};
  const auto kernel = params.x.dtype == DType::bfloat16 ? kernel_for<gpu::bf16> : kernel_for<gpu::fp16>;
  gpu::launch(kernel(gemm::unpacking_of(w)), grid, call, params);
}

}  // namespace verglas::hopper::mixed_input

namespace verglas::hopper::gemm {

Variant mixed_inputs() {
  const auto launch = [](Arguments& args, int processors, const Call& call) {
    const Epilogue& e = args.epilogue;
    const bool has_glu = e.glu == GluPass::forward;
    mixed_input::Params params{.x = args.x,
                               .w = args.w,
                               .y = has_glu ? e.activated : e.copy,
                               .linear = args.linear,
                               .has_glu = has_glu,
                               .options = e.options,
                               .table = args.schedule.table(),
                               .x_rows = args.tokens,
                               .prob = e.prob};
    params.partition = mixed_input::partition_of(params, e.rows, processors);
    mixed_input::launch(params, call);
  };
  return {"weights expanded in registers, few rows", mixed_input::kTiling, launch};
}

}  // namespace verglas::hopper::gemm
