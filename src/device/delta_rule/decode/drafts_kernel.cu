// The kernel for calls that have drafts, and for the listed sequences of a mixed batch.
//
// The host does not know how many sequences are listed. So it launches as many blocks as the GPU holds at once, and
// they claim tiles until none are left.
//
// The state leaves no registers for loading a token ahead. So the block divides into groups of threads, called loaders,
// and in each round every loader reads one token into shared memory. With four loaders, four drafts cost one trip to
// memory.
#include "device/beside.cuh"
#include "device/delta_rule/decode/recurrence.cuh"
#include "device/draft_places.cuh"

namespace verglas::gpu::delta_rule::decode {
namespace {

// A block's tile. One thread finds it, and it stays in shared memory, since the state leaves few registers.
struct Work {
  bool exists;
  Place place;
  Task task;
  DraftPlaces places;
  /// The states that `slot_after` counts.
  Lines states;

  __device__ void claim(const Arguments& a, const DraftArguments& d, const DecodeList& list) {
    Place at(a, list ? atomicAdd(&list.counters->claimed, 1) : blockIdx.x);
    exists = !list || at.sequence < list.counters->sequences;
    if (!exists) return;
    if (list) at.sequence = list.sequences[at.sequence];
    const int own = min(at.sequence, a.sequences - 1);
    const DraftPlaces found(d.tree, own, d.accepted.value(d.accepted.fetch<Via::l1>(own, 0, -1)));
    task = find_task<Via::l1>(a, at.sequence, found.first_column(d.count));
    place = at, places = found;
    states = found.has_row() ? d.states : a.final;
    states.data += found.row_bytes(d.tree);
  }

  /// This thread's. Nothing that follows from it is kept in a register from an earlier call.
  __device__ Place own_place() const {
    Place at = place;
    at.thread = static_cast<int>(opaque_thread_index());
    return at;
  }

  __device__ int length() const { return task.end - task.begin; }

  /// Where the state goes after token t of the sequence. Negative for nowhere.
  __device__ int slot_after(const Arguments& a, const DraftArguments& d, int t) const {
    if (!places.has_drafts()) return t + 1 == length() ? task.slot : -1;
    return places.slot_after(
        t, d.count, [&](int column) { return a.slot(a.state_indices.fetch<Via::l1>(place.sequence, column, 0)); });
  }
};

// What a loader leaves in shared memory.
struct Token {
  Vectors vectors;
  Column columns[DeltaRule::kMaxHeadSize];
  /// The token whose state it starts from, or -1; and the slot for its own.
  int parent, slot;
};

// Reads a round of tokens, from the sequence's number `first` on. `meanwhile` runs when the loads are in flight.
template <class Meanwhile>
__device__ __forceinline__ void read_tokens(const Arguments& a, const DraftArguments& d, const Work& work, int first,
                                            Token* tokens, const Meanwhile& meanwhile) {
  Place at = work.own_place();
  const int loader = at.thread >> a.tiling.loader_bits, t = first + loader;
  at.thread -= loader << a.tiling.loader_bits;
  const bool has_token = loader < a.tiling.loaders && t < work.length();
  Given source;
  Gates gates;
  if (has_token) {
    source.aim_token(a, at, work.task.batch, work.task.begin + t), source.fetch_token(a, at);
    gates.aim(a, at, work.task.batch, work.task.begin + t), gates.fetch(a, at);
  }
  meanwhile();
  if (!has_token) return;
  Token& token = tokens[loader];
  const Qkv x = source.arrive(a, at, false);
  if (at.warp_has_keys()) gates.share_keys(a, at, x.q, x.k, token.vectors);
  if (at.warp_has_values()) token.columns[at.thread] = gates.column(a, x.v);
  if (at.thread == kMostKeys - 1)
    token.parent = work.places.parent(d.tree, at.sequence, t), token.slot = work.slot_after(a, d, t);
}

// The state after token `parent`, or before the sequence if that is -1. A thread reads only what it has stored itself.
template <class Patch>
__device__ void fetch_state(const Arguments& a, const Work& work, int parent, Patch& state) {
  const Lines from = parent >= 0 ? work.states : a.initial;
  state.aim(from, parent >= 0 ? parent : work.task.resumes ? work.task.slot : -1, work.place);
  state.fetch(from);
}

template <class Patch>
__device__ __forceinline__ void run_tile(const Arguments& a, const DraftArguments& d, const Work& work) {
  extern __shared__ float4 memory[];
  auto* tokens = reinterpret_cast<Token*>(memory);
  auto* sums = reinterpret_cast<float*>(tokens + a.tiling.loaders);
  const Task& task = work.task;
  if (task.slot < 0) return clear(a, work.own_place(), task);
  if (!task.has_work() && work.places.has_drafts()) return;
  Patch state(a, work.own_place());
  read_tokens(a, d, work, 0, tokens, [&] { fetch_state(a, work, -1, state); });
  state.unpack(a);
  if (!task.has_work()) return state.store(a, a.final, task.slot, work.place);
  __syncthreads();
#pragma unroll 1
  for (int t = 0, i = 0; t < work.length(); ++t, ++i) {
    if (i == a.tiling.loaders) {
      __syncthreads();
      read_tokens(a, d, work, t, tokens, [] {});
      __syncthreads();
      i = 0;
    }
    Token& token = tokens[i];
    const Place at = work.own_place();
    state.place(a, at);
    if (token.parent != t - 1) fetch_state(a, work, token.parent, state), state.unpack(a);
    const Column& column = token.columns[at.thread % DeltaRule::kMaxHeadSize];
    const auto store = [&] { state.store(a, work.states, token.slot, work.place); };
    const Results results = take_token(a, at, column, token.vectors, sums, state, store);
    results.store(a, work.own_place(), task, task.begin + t);
  }
}

template <class Patch>
__global__ void __launch_bounds__(kMostThreads)
    decode_drafts(const Screen screen, const __grid_constant__ Arguments a, const __grid_constant__ DraftArguments d,
                  const DecodeList list, const __grid_constant__ SequenceCheck check) {
  // With a list, the scan of the prompts still runs.
  list ? start_beside_previous_kernel() : await_previous_kernel();
  __shared__ Work work;
  if (threadIdx.x == 0) work.claim(a, d, list);
#pragma unroll 1
  for (;;) {
    __syncthreads();
    if (!work.exists) return end_after_previous_kernel();
    run_tile<Patch>(a, d, work);
    if (!list) break;
    __syncthreads();
    if (threadIdx.x == 0) work.claim(a, d, list);
  }
  finish_check(screen, check, finds_fault(screen, check, work.place.sequence, opaque_thread_index(), blockDim.x));
}

}  // namespace

void launch_drafts(const Call& call, const Arguments& a, const DraftArguments& drafts, const DecodeList& list,
                   const DecodeCheck& check) {
  with_patch(a, [&]<class Patch>(std::type_identity<Patch>) {
    const uint32_t blocks = list ? std::min(all_blocks(a), a.tiling.first_wave) : all_blocks(a);
    Grid grid = grid_of<Patch>(a, blocks);
    grid.shared_bytes += a.tiling.loaders * int{sizeof(Token)};
    launch(decode_drafts<Patch>, grid, call, check.screen, a, drafts, list, check.sequences);
  });
}

}  // namespace verglas::gpu::delta_rule::decode
