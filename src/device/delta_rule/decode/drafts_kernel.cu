// The kernel for calls that have drafts, and for the listed sequences of a mixed batch.
//
// The host does not know how many sequences are listed. So it launches as many blocks as the GPU holds at once, and
// they claim tiles until none are left.
#include "device/beside.cuh"
#include "device/delta_rule/decode/recurrence.cuh"
#include "device/draft_places.cuh"

namespace verglas::gpu::delta_rule::decode {
namespace {

// The states that `slot_after` counts.
__device__ Lines states_of(const Arguments& a, const DraftArguments& d, const DraftPlaces& places) {
  Lines states = places.has_row() ? d.states : a.final;
  states.data += places.row_bytes(d.tree);
  return states;
}

// A block's tile. One thread finds it, and it stays in shared memory, since the state leaves few registers.
struct Work {
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t tile;
  int sequence;
  Task task;
  DraftPlaces places;

  __device__ void claim(const Arguments& a, const DraftArguments& d, const DecodeList& list) {
    const uint32_t tiles_each = a.heads * a.tiling.slices;
    const uint32_t claimed = list ? atomicAdd(&list.counters->claimed, 1) : blockIdx.x;
    const auto number = static_cast<int>(claimed / tiles_each);
    tile = list && number >= list.counters->sequences ? kNone : claimed;
    if (tile == kNone) return;
    const int n = list ? list.sequences[number] : number;
    const int own = min(n, a.sequences - 1);
    const DraftPlaces found(d.tree, own, d.accepted.value(d.accepted.fetch<Via::l1>(own, 0, -1)));
    task = find_task<Via::l1>(a, n, found.first_column(d.count));
    sequence = n, places = found;
  }

  /// Where the state goes after token t of the sequence. Negative for nowhere.
  __device__ int slot_after(const Arguments& a, const DraftArguments& d, int t) const {
    if (!places.has_drafts()) return task.begin + t + 1 == task.end ? task.slot : -1;
    return places.slot_after(t, d.count,
                             [&](int column) { return a.slot(a.state_indices.fetch<Via::l1>(sequence, column, 0)); });
  }
};

// The state leaves no registers for loading a token ahead, but then each need only come from L2.
__device__ void prefetch_later_tokens(const Arguments& a, const Place& at, const Task& task) {
#pragma unroll 1
  for (int token = task.begin + 1; token < task.end; ++token) {
    Given source;
    Gates gates;
    source.aim_token(a, at, task.batch, token), gates.aim(a, at, task.batch, token);
    source.prefetch(a, at), gates.prefetch(a, at);
  }
}

template <class Patch>
__device__ __forceinline__ void run_tile(const Arguments& a, const DraftArguments& d, const Work& work) {
  const auto& [tile, n, task, places] = work;
  Place at(a, tile);
  make_opaque(at.thread);
  if (task.slot < 0) return clear(a, at, task);
  if (!task.has_work() && places.has_drafts()) return;
  prefetch_later_tokens(a, at, task);
  Recurrence<Patch, Given, const Task&> recurrence(a, at, task);
  recurrence.fetch(a);
  if (!task.has_work()) return recurrence.pass_on(a);
#pragma unroll 1
  for (int t = 0;; ++t) {
    recurrence.step(a, work.task.begin + t, [&](const Patch& state, const Place& own) {
      state.store(a, states_of(a, d, work.places), work.slot_after(a, d, t), own);
    });
    if (task.begin + t + 1 == task.end) return;
    __syncthreads();
    // A thread reads only the elements that it has stored itself.
    if (const int parent = places.parent(d.tree, n, t + 1); parent != t) {
      const int first_slot = task.resumes ? task.slot : -1;
      recurrence.restart(a, parent >= 0 ? states_of(a, d, places) : a.initial, parent >= 0 ? parent : first_slot);
    }
    recurrence.fetch_next(a, task.begin + t + 1);
  }
}

template <class Patch>
__global__ void __launch_bounds__(kMostThreads)
    decode_drafts(const Screen screen, const __grid_constant__ Arguments a, const __grid_constant__ DraftArguments d,
                  const DecodeList list, const __grid_constant__ SequenceCheck check) {
  // With a list, the scan of the prompts still runs.
  list ? start_beside_previous_kernel() : await_previous_kernel();
  __shared__ Work work;
#pragma unroll 1
  do {
    __syncthreads();
    if (threadIdx.x == 0) work.claim(a, d, list);
    __syncthreads();
    if (work.tile == Work::kNone) break;
    run_tile<Patch>(a, d, work);
  } while (list);
  if (list) return end_after_previous_kernel();
  finish_check(screen, check, finds_fault(screen, check, work.sequence, threadIdx.x, blockDim.x));
}

}  // namespace

void launch_drafts(const Call& call, const Arguments& a, const DraftArguments& drafts, const DecodeList& list,
                   const DecodeCheck& check) {
  with_patch(a, [&]<class Patch>(std::type_identity<Patch>) {
    const uint32_t blocks = list ? std::min(all_blocks(a), a.tiling.first_wave) : all_blocks(a);
    launch(decode_drafts<Patch>, grid_of<Patch>(a, blocks), call, check.screen, a, drafts, list, check.sequences);
  });
}

}  // namespace verglas::gpu::delta_rule::decode
