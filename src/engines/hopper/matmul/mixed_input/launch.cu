#include "device/launch.cuh"
#include "engines/hopper/matmul/arguments.cuh"
#include "engines/hopper/matmul/launch.h"
#include "engines/hopper/matmul/mixed_input/shared.cuh"

namespace verglas::hopper::mixed_input {
namespace {

constexpr Tiling kTiling{kMostTokens, 8};
constexpr int kSharedBytes = 227 * 1024;

Partition partition_of(const Params& params, int64_t rows, int processors) {
  const Matrix& w = params.w;
  Partition p{.tile_width = params.is_gated() ? kTileRows / 2 : kTileRows,
              .k_tiles = static_cast<int>(blocks_of(gemm::row_bytes(w), kTileBytes))};
  p.column_tiles = blocks_of(params.y.columns, p.tile_width);
  p.blocks = std::min<int64_t>(kTiling.bound(rows, w.batch) * p.column_tiles, processors);
  p.row_stride = p.blocks / p.column_tiles, p.column_stride = p.blocks % p.column_tiles;
  p.stage_bytes = kWeightBytes + kMostTokens * kTileBytes * 16 / bits_in(w.encoding.data);
  p.stages = std::min<int>((kSharedBytes - sizeof(Shared)) / p.stage_bytes, kMostStages);
  return p;
}

RowPairs pairs_of(const Params& params) {
  if (!params.is_gated()) return {.distance = 2, .staged_distance = 2, .second_half = kTileRows / 2};
  const GluLayout layout = params.options.layout;
  return {.distance = static_cast<int>(params.options.value_distance(params.y.columns)),
          .staged_distance = static_cast<int>(params.options.value_distance(kTileRows / 2)),
          .spread = layout == GluLayout::halves        ? 0
                    : layout == GluLayout::interleaved ? ~0
                                                       : ~31,
          .second_half = layout == GluLayout::halves ? static_cast<int>(params.y.columns) : kTileRows / 2};
}

void launch(gemm::Arguments& args, int processors, const Call& call) {
  const Epilogue& e = args.epilogue;
  const bool has_glu = e.glu == GluPass::forward;
  Params params{.x = args.x,
                .w = args.w,
                .y = has_glu ? e.activated : e.copy,
                .linear = args.linear,
                .has_glu = has_glu,
                .options = e.options,
                .table = args.schedule.table(),
                .x_rows = args.tokens,
                .prob = e.prob,
                .scale_steps = gemm::ScaleSteps::of(args.w, args.x.dtype)};
  params.partition = partition_of(params, e.rows, processors);
  params.pairs = pairs_of(params);
  const gpu::DeviceGuard guard(call.device());
  params.w_map = gemm::map_of_weights(args.w, kTileRows / 2);
  const gpu::Grid grid{
      .blocks = dim3(params.partition.blocks), .threads = kThreads, .shared_bytes = kSharedBytes, .starts_early = true};
  const auto kernel = args.x.dtype == DType::bfloat16 ? kernel_for<gpu::bf16> : kernel_for<gpu::fp16>;
  gpu::launch(kernel(gemm::unpacking_of(args.w)), grid, call, params);
}

}  // namespace
}  // namespace verglas::hopper::mixed_input

namespace verglas::hopper::gemm {

Variant mixed_inputs() {
  return {"weights expanded in registers, few rows", mixed_input::kTiling, mixed_input::launch};
}

}  // namespace verglas::hopper::gemm
