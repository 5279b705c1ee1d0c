// The kernel for a call of only decodes: a block for each tile of each state.
#include "device/delta_rule/decode/recurrence.cuh"
#include "device/launch.cuh"

namespace verglas::gpu::delta_rule::decode {
namespace {

// With programmatic dependent launch, a block computes its addresses while the previous kernel still runs, from the
// indices as they are then. That kernel may yet change them, so the block reads them again after issuing its loads,
// which any indices keep within bounds. Blocks after the first wave start too late to gain from that, and read them
// once.
template <class Patch, class Source>
__global__ void __launch_bounds__(Source::kThreads)
    decode_tiles(const Screen screen, const __grid_constant__ Arguments a,
                 const __grid_constant__ SequenceCheck check) {
  const Place at(a);
  const bool is_guessing = blockIdx.x < a.tiling.first_wave || !a.has_indices;
  if (!is_guessing) await_previous_kernel();
  Task task = is_guessing ? find_task<Via::l2>(a, at.sequence) : find_task<Via::l1>(a, at.sequence);
  bool found = false;
#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    Recurrence<Patch, Source> recurrence(a, at, task);
    if (a.tiling.prefetches && task.has_work()) recurrence.prefetch(a);
    if (is_first) await_previous_kernel();
    // The last warp has the least to do before the first barrier, and until the loads it has registers to spare.
    if (is_first && threadIdx.x + 32 >= blockDim.x)
      found = finds_fault(screen, check, at.sequence, threadIdx.x % 32, 32);
    recurrence.fetch(a);
    if (is_first && is_guessing && a.has_indices) {
      const Task guess = task;
      task = find_task<Via::l1>(a, at.sequence);
      if (task != guess) continue;
    }
    task.slot < 0 ? clear(a, at, task) : task.has_work() ? recurrence.run(a) : recurrence.pass_on(a);
    break;
  }
  finish_check(screen, check, found);
}

}  // namespace

void launch_decodes(const Call& call, const Arguments& a, const DecodeCheck& check) {
  with_patch(a, [&]<class Patch>(std::type_identity<Patch>) {
    Grid grid = grid_of<Patch>(a, all_blocks(a));
    grid.cluster = a.tiling.convolves ? a.k_group : 1;
    launch(a.tiling.convolves ? decode_tiles<Patch, Convolved> : decode_tiles<Patch, Given>, grid, call, check.screen,
           a, check.sequences);
  });
}

}  // namespace verglas::gpu::delta_rule::decode
