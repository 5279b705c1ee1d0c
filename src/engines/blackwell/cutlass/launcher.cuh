// Makes a `GroupedKernel` of one of CUTLASS's pointer-array kernels.
#pragma once

// clang-format off: CUTLASS's headers need this order
#include "engines/blackwell/cutlass/types.cuh"

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/device_kernel.h>
// clang-format on

#include "device/launch.cuh"
#include "engines/blackwell/grouped_kernel.h"

namespace verglas::blackwell {

/// `Config` has `Arch`, `OperatorClass`, the `Element` of both operands and its `kAlignment`, the `Tile`, and a
/// `MainloopSchedule` and an `EpilogueSchedule`. There is no cluster.
template <class Config>
class Launcher {
 public:
  static GroupedKernel kernel() { return {Gemm::SharedStorageSize, workspace_bytes, launch}; }

 private:
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  using RowMajor = cutlass::layout::RowMajor*;
  using ColumnMajor = cutlass::layout::ColumnMajor*;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Config::Arch, typename Config::OperatorClass, typename Config::Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, RowMajor, 8, cutlass::bfloat16_t, RowMajor,
      8, typename Config::EpilogueSchedule>::CollectiveOp;
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int{sizeof(typename Epilogue::SharedStorage)}>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Config::Arch, typename Config::OperatorClass, typename Config::Element, RowMajor, Config::kAlignment,
      typename Config::Element, ColumnMajor, Config::kAlignment, float, typename Config::Tile, Cluster, Stages,
      typename Config::MainloopSchedule>::CollectiveOp;
  using Gemm = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<GroupShape>, Mainloop, Epilogue>;

  static_assert(Gemm::SharedStorageSize <= 227 << 10, "a block of sm_90 or sm_100 has 227 KiB of shared memory");

  template <class T>
  static void set_addresses(T**& field, const std::byte** addresses) {
    field = reinterpret_cast<T**>(addresses);
  }

  // Each cast must give the field's own type, so this does not compile if the setup kernel writes another.
  static typename Gemm::Arguments arguments_for(const Groups& groups, int processors) {
    typename Gemm::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    // With no shapes on the host, the grid covers the GPU, and each block finds its own tiles.
    args.problem_shape = {groups.count, static_cast<GroupShape*>(groups.shapes), nullptr};
    args.hw_info.sm_count = processors;

    set_addresses(args.mainloop.ptr_A, groups.x.data);
    set_addresses(args.mainloop.ptr_B, groups.w.data);
    args.mainloop.dA = static_cast<RowStride*>(groups.x.strides);
    args.mainloop.dB = static_cast<RowStride*>(groups.w.strides);
    if constexpr (std::is_same_v<typename Config::OperatorClass, cutlass::arch::OpClassBlockScaledTensorOp>) {
      set_addresses(args.mainloop.ptr_SFA, groups.x.scales);
      set_addresses(args.mainloop.ptr_SFB, groups.w.scales);
      args.mainloop.layout_SFA = static_cast<ScaleMap<Config::kBlock>*>(groups.x.scale_layouts);
      args.mainloop.layout_SFB = static_cast<ScaleMap<Config::kBlock>*>(groups.w.scale_layouts);
    }

    args.epilogue.ptr_D = reinterpret_cast<cutlass::bfloat16_t**>(groups.y);
    args.epilogue.dD = static_cast<RowStride*>(groups.y_strides);
    args.epilogue.thread.alpha_ptr_array = groups.alpha_addresses;
    args.epilogue.thread.dAlpha = {cute::_0{}, cute::_0{}, 1};
    return args;
  }

  // The workspace has each block's own tensor maps, which it writes before it reads them.
  static int64_t workspace_bytes(int processors) { return Gemm::get_workspace_size(arguments_for({}, processors)); }

  static void launch(const Groups& groups, int processors, std::byte* workspace, const Call& call) {
    const gpu::DeviceGuard guard(call.device());  // The driver encodes tensor maps only in a context.
    const typename Gemm::Params params = Gemm::to_underlying_arguments(arguments_for(groups, processors), workspace);
    const gpu::Grid grid{Gemm::get_grid_shape(params), Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize};
    gpu::launch(cutlass::device_kernel<Gemm>, grid, call, params);
  }
};

/// What the three formats share. A k-tile is 128 bytes of each row.
template <class Scaled, int Block, class Schedule>
struct BlockScaled {
  using Arch = cutlass::arch::Sm100;
  using OperatorClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using Element = Scaled;
  static constexpr int kBlock = Block, kAlignment = 128 / cutlass::sizeof_bits_v<typename Scaled::DataType>;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<8 * kAlignment>>;
  using MainloopSchedule = Schedule;
  using EpilogueSchedule = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

}  // namespace verglas::blackwell
