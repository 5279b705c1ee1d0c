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

// One thread's part of the recurrence, over all tokens of a sequence.
template <class Patch, class Source>
class Recurrence {
 public:
  /// Finds the addresses of the states and of the first token, and loads nothing.
  __device__ Recurrence(const Arguments& a, const Place& at, const Task& task) : at_(at), task_(task), state_(a, at) {
    state_.aim(a.initial, task.resumes ? task.slot : -1, at);
    if (a.tiling.prefetches || blockIdx.x >= a.tiling.first_wave) state_.prefetch(a.initial);
    source_.aim_sequence(a, at, task);
    aim(a, task.begin);
  }

  __device__ void prefetch(const Arguments& a) const {
    source_.prefetch(a, at_);
    gates_.prefetch(a, at_);
  }

  __device__ void fetch(const Arguments& a) {
    source_.fetch_sequence(a);
    if (task_.has_work()) fetch_token(a);
    state_.fetch(a.initial);
  }

  __device__ void run(const Arguments& a) {
    source_.unpack(a);
#pragma unroll 1
    for (int token = task_.begin;; ++token) {
      step(a, token);
      if (token + 1 == task_.end) return source_.close(a, at_, task_, true);
      // Most sequences have one token, so no address is worth a register throughout a loop.
      make_opaque(at_.thread, at_.head), state_.make_place_opaque();
      aim(a, token + 1);
      fetch_token(a);
      __syncthreads();
    }
  }

  /// For an empty sequence: its final states are its initial ones.
  __device__ void pass_on(const Arguments& a) {
    state_.unpack(a);
    state_.store(a, a.final, task_.slot, at_);
    source_.unpack(a);
    source_.close(a, at_, task_, false);
  }

 private:
  __device__ void aim(const Arguments& a, int token) {
    source_.aim_token(a, at_, task_.batch, token);
    gates_ = {};
    gates_.aim(a, at_, task_.batch, token);
  }

  __device__ void fetch_token(const Arguments& a) {
    source_.fetch_token(a, at_);
    gates_.fetch(a, at_);
  }

  __device__ void step(const Arguments& a, int token) {
    __shared__ Vectors vectors;
    extern __shared__ float4 sums[];
    const bool is_first = token == task_.begin;
    const Qkv x = source_.arrive(a, at_, is_first);
    if (at_.warp_has_keys()) gates_.share_keys(a, at_, x.q, x.k, vectors);
    const Column column = at_.warp_has_values() ? gates_.column(a, x.v) : Column{};
    if (is_first) state_.unpack(a);
    __syncthreads();
    const auto store = [&] { state_.store(a, a.final, token + 1 == task_.end ? task_.slot : -1, at_); };
    take_token(a, at_, column, vectors, reinterpret_cast<float*>(sums), state_, store).store(a, at_, task_, token);
  }

  Place at_;
  Task task_;
  Patch state_;
  Source source_;
  Gates gates_;
};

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
