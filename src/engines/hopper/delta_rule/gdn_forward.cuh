// The GDN forward kernel: two preparers feed one or two scan warpgroups.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gdn_prepare.cuh"
#include "engines/hopper/delta_rule/gdn_scan.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1) gdn_forward(const __grid_constant__ ForwardArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<GdnShared<Config>*>(memory);

  const Task task = Task::of_block(args, Config::kSummary);
  if (task.segment.sequence < 0) return;
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();

  constexpr bool kCrowded = Config::kValuePanels == 2;
  const int group = warp_index() / kBlocks;
  const int warp = warp_index() % kBlocks;
  if (group < Config::kPreparers) {
    shrink_registers<kCrowded ? 72 : 120>();
    GdnPreparer<Config>(args, shared, task, group, warp).run();
  } else {
    grow_registers<kCrowded ? 184 : 240>();
    GdnScan<Config>(args, shared, task, group - Config::kPreparers, warp).run();
  }
}

template <class T>
void launch_gdn_forward(const ForwardArguments& arguments, ForwardShape shape, int segments, const Call& call) {
  const auto launch = [&]<class Config>(Config) {
    const gpu::Grid grid{.blocks = dim3(segments * arguments.heads * arguments.slices),
                         .threads = Config::kThreads,
                         .shared_bytes = sizeof(GdnShared<Config>)};
    gpu::launch(gdn_forward<Config>, grid, call, arguments);
  };
  const auto with_keys = [&]<int KeyPanels>() {
    if (shape.summary) return launch(GdnConfig<T, KeyPanels, 2, true>{});
    if (shape.value_panels == 2) return launch(GdnConfig<T, KeyPanels, 2, false>{});
    return launch(GdnConfig<T, KeyPanels, 1, false>{});
  };
  shape.key_panels == 1 ? with_keys.template operator()<1>() : with_keys.template operator()<2>();
}

}  // namespace verglas::hopper::delta_rule
