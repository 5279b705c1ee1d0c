// The setup kernel: it turns the experts' rows into the arrays that CUTLASS reads.
#include "device/launch.cuh"
#include "device/matmul/linear.cuh"
#include "engines/blackwell/cutlass/types.cuh"
#include "engines/blackwell/expert_tiles.cuh"
#include "engines/blackwell/passes.h"

namespace verglas::blackwell {
namespace {

using matmul::Matrix;

constexpr int kThreads = 128;

struct Params {
  Matrix x, w, y;
  matmul::TileTable table;
  ScaleCopy x_scales, w_scales;
  matmul::Linear linear;
  bool has_alphas;
};

// A lone row has no stride of its own.
__device__ RowStride stride_of(const Matrix& m) {
  return {m.rows == 1 ? m.columns : m.row_stride / m.column_stride << m.encoding.packing(), {}, {}};
}

template <int Block>
__device__ void describe_scale_layouts(const Groups& groups, int expert, GroupShape shape) {
  static_cast<ScaleMap<Block>*>(groups.x.scale_layouts)[expert] = ScaleConfig<Block>::tile_atom_to_shape_SFA(shape);
  static_cast<ScaleMap<Block>*>(groups.w.scale_layouts)[expert] = ScaleConfig<Block>::tile_atom_to_shape_SFB(shape);
}

__global__ void describe_groups(Groups groups, const __grid_constant__ Params p) {
  const int e = blockIdx.x * kThreads + threadIdx.x;
  if (e >= groups.count) return;
  const ExpertTiles own = tiles_of(p.table, e);
  const GroupShape shape(static_cast<int>(own.rows), static_cast<int>(p.w.rows), static_cast<int>(p.w.columns));
  static_cast<GroupShape*>(groups.shapes)[e] = shape;
  groups.x.data[e] = p.x.address(0, own.first_row, 0);
  groups.w.data[e] = p.w.base(e);
  groups.y[e] = p.y.address(0, own.first_row, 0);
  static_cast<RowStride*>(groups.x.strides)[e] = stride_of(p.x);
  static_cast<RowStride*>(groups.w.strides)[e] = stride_of(p.w);
  static_cast<RowStride*>(groups.y_strides)[e] = stride_of(p.y);
  groups.alphas[e] = p.has_alphas ? p.linear.expert_scale(e) : 1;
  groups.alpha_addresses[e] = groups.alphas + e;
  if (!p.x.is_scaled()) return;

  groups.x.scales[e] = p.x_scales.tile(own.first_tile);
  groups.w.scales[e] =
      p.w_scales.data != nullptr ? p.w_scales.tile(e * p.table.tiling.count(p.w.rows)) : p.w.first_scale(e);
  p.x.encoding.block() == 16 ? describe_scale_layouts<16>(groups, e, shape)
                             : describe_scale_layouts<32>(groups, e, shape);
}

}  // namespace

Groups allocate_groups(WorkspaceAllocator& allocator, int experts) {
  static_assert(sizeof(ScaleMap<16>) == sizeof(ScaleMap<32>));
  const auto operand = [&] {
    return Groups::Operand{allocator.allocate<const std::byte*>(experts), allocator.allocate<RowStride>(experts),
                           allocator.allocate<const std::byte*>(experts), allocator.allocate<ScaleMap<16>>(experts)};
  };
  return {.count = experts,
          .shapes = allocator.allocate<GroupShape>(experts),
          .x = operand(),
          .w = operand(),
          .y = allocator.allocate<std::byte*>(experts),
          .y_strides = allocator.allocate<RowStride>(experts),
          .alphas = allocator.allocate<float>(experts),
          .alpha_addresses = allocator.allocate<const float*>(experts)};
}

void launch_setup(const Groups& groups, const matmul::Work& work, const matmul::TileTable& table, ScaleCopy x_scales,
                  ScaleCopy w_scales, const Call& call) {
  const matmul::Gemm& p = *work.gemm;
  gpu::launch(
      describe_groups, {.blocks = dim3(gpu::ceil_div(groups.count, kThreads)), .threads = kThreads}, call, groups,
      Params{p.a, p.b, work.epilogue.copy, table, x_scales, w_scales, matmul::Linear(p), !needs_factor_pass(p)});
}

}  // namespace verglas::blackwell
