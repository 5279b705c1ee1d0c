// The delta rule for a call of only decodes, token by token in float32 and without tensor cores. A block holds one tile
// of one state in its registers: all the keys, by some of the values. recurrence.cuh has the equations.
//
//   Patch    a thread's part of the tile. A line is a row of the state as it is stored, and a quad is four consecutive
//            elements of a line
//   Source   where q, k and v come from: memory, or the fused convolution
//
// A small batch is bound by latency, so each load has three steps that the kernel can move apart: `aim` computes its
// address, `fetch` issues it, and `unpack` or `value` first uses its result.
#include "device/delta_rule/decode/recurrence.cuh"
#include "device/launch.cuh"

namespace verglas::gpu::delta_rule::decode {
namespace {

// With programmatic dependent launch, a block computes its addresses while the previous kernel still runs. It does so
// speculatively, because that kernel may yet change the indices. So after issuing its loads, which are in bounds for
// any indices, the block reads the indices again, and repeats the loop if they differ. Blocks after the first wave
// start too late to gain from that, and read them once.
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
    // The last warp checks the indices (see decode_check.cuh). It has the least to do before the first barrier, and
    // until the loads it has registers to spare.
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
