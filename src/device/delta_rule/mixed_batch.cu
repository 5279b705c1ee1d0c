#include "device/block_counter.cuh"
#include "device/delta_rule/decodes.cuh"
#include "device/delta_rule/mixed_batch.cuh"
#include "device/launch.cuh"
#include "device/offsets.cuh"
#include "ops/delta_rule/sizes.h"
#include "ops/slot_checkpoints.h"

namespace verglas::gpu::delta_rule {
namespace {

constexpr int kThreads = 1024;
// The chunked kernels launch blocks and take workspace for each place in the list of prompts, used or not. So the list
// has one place for this many tokens of the call, which is enough for all longer sequences. Shorter prompts take the
// places that are left, and go token by token if there are too few.
constexpr int64_t kTokensPerPlace = 32;
// The chunked kernels are much faster if they are planned for one prompt than for many. So from
// this many tokens on they are launched both ways, and a prompt that has most of the tokens gets the second launch.
constexpr int64_t kLeastTokensForLeader = 4096;
// The chunked kernels see a list of prompts as operands of this buffer, which no graph has. Their offsets are in the
// workspace.
constexpr int kListBuffer = -3;

// The index operands of a call that has the prompts alone.
struct PromptList {
  int64_t places;
  longlong2* bounds;
  int64_t *slots, *checkpoint_offsets, *checkpoint_slots;
  bool* resumes;
  /// Of those arrays, in the workspace.
  int64_t offsets[5];

  PromptList(WorkspaceAllocator& workspace, int64_t places) : places(places) {
    const auto allocate = [&]<class T>(T*& array, int64_t count, int64_t& offset) {
      offset = workspace.bytes();
      array = workspace.allocate<T>(count);
    };
    allocate(bounds, places + 1, offsets[0]);
    allocate(slots, places, offsets[1]);
    allocate(resumes, places, offsets[2]);
    allocate(checkpoint_offsets, places, offsets[3]);
    allocate(checkpoint_slots, places, offsets[4]);
  }

  /// The op's node, for a call that has the prompts alone.
  Node with_prompts_alone(Node node) const {
    const Device device = node.inputs[0].device;
    const auto listed = [&](int array, DType dtype, const Dims& shape) {
      return Operand{TensorSpec::contiguous(dtype, shape, device), {}, kListBuffer, offsets[array]};
    };
    auto in = detail::make_fields<DeltaRule::Inputs<Operand>>([&](int i) { return node.inputs[i]; });
    in.cu_seqlens = listed(0, DType::int64, {places + 1, 2});
    in.state_indices = listed(1, DType::int64, {places});
    in.has_initial_state = listed(2, DType::boolean, {places});
    if (in.checkpoint_offsets) {
      in.checkpoint_offsets = listed(3, DType::int64, {places});
      in.checkpoint_indices = listed(4, DType::int64, {places});
    }
    in.num_accepted_tokens = in.draft_states = in.draft_indices = in.draft_parents = {};
    node.inputs = detail::list_fields<Operand>(in);
    for (size_t i = 0; i < node.inputs.size(); ++i) node.inputs[i].name = node.op.input_names()[i];
    // Backward takes it that such a call has saved nothing.
    *std::ranges::find(node.outputs, "saved_states", &Operand::name) = {};
    return node;
  }
};

struct Lists {
  /// The leader's has one place, or none.
  PromptList prompts, leader;
  DecodeList decodes;

  Lists(WorkspaceAllocator& workspace, const DeltaRule& op, const delta::Sizes& s)
      : prompts(workspace,
                op.batch_invariant ? s.sequences : std::min(s.sequences, ceil_div(s.tokens, kTokensPerPlace))),
        leader(workspace, !op.batch_invariant && s.sequences > 1 && s.tokens >= kLeastTokensForLeader ? 1 : 0),
        decodes(DecodeList::allocate(workspace, s.sequences)) {}
};

enum class Kind : uint8_t { idle, decode, short_prompt, long_prompt };

struct Batch : Decodes {
  Offsets cu_seqlens;
  int sequences;
  int64_t tokens;
  /// With `batch_invariant` only drafts go token by token.
  int64_t most_decode_tokens;
  SlotCheckpoints checkpoints;

  __device__ int64_t length(int n) const {
    const auto [batch, begin, end] = cu_seqlens.sequence(n, tokens);
    return end - begin;
  }

  __device__ Kind kind(int n) const {
    if (n >= sequences) return Kind::idle;
    if (length(n) == 0) return is_idle_if_empty(n) ? Kind::idle : Kind::decode;
    if (has_drafts(n) || length(n) <= most_decode_tokens) return Kind::decode;
    return length(n) <= kTokensPerPlace ? Kind::short_prompt : Kind::long_prompt;
  }
};

__device__ void list_prompt(const Batch& batch, int n, const PromptList& list, int place) {
  const Sequence tokens = batch.cu_seqlens.sequence(n, batch.tokens);
  list.bounds[place] = {tokens.begin, tokens.end};
  list.slots[place] = batch.slots.slot(n), list.resumes[place] = batch.slots.resumes(n);
  list.checkpoint_offsets[place] = batch.checkpoints.offset(n);
  list.checkpoint_slots[place] = batch.checkpoints ? batch.checkpoints.slot(n) : -1;
}

__device__ void end_list(const Batch& batch, const PromptList& list, int used) {
  const Sequence all = batch.cu_seqlens.all(batch.sequences, batch.tokens);
  for (int place = used + threadIdx.x; place < list.places; place += blockDim.x) {
    list.bounds[place] = {all.end, all.end};
    list.slots[place] = list.checkpoint_slots[place] = -1;
    list.resumes[place] = false, list.checkpoint_offsets[place] = 0;
  }
  if (threadIdx.x == 0) list.bounds[list.places] = {all.begin, all.end};
}

__global__ void __launch_bounds__(kThreads)
    sort_sequences(const __grid_constant__ Batch batch, const __grid_constant__ Lists lists) {
  __shared__ unsigned long long long_prompts_tokens;
  if (threadIdx.x == 0) long_prompts_tokens = 0;
  __syncthreads();
  await_previous_kernel();
  int64_t spare_places = lists.prompts.places;
  for (int first = 0; first < batch.sequences; first += blockDim.x) {
    const bool is_long = batch.kind(first + threadIdx.x) == Kind::long_prompt;
    if (is_long && lists.leader.places > 0) atomicAdd(&long_prompts_tokens, batch.length(first + threadIdx.x));
    spare_places -= __syncthreads_count(is_long);
  }

  BlockCounter short_prompts, as_prompts, as_decodes;
  bool has_leader = false;
  for (int first = 0; first < batch.sequences; first += blockDim.x) {
    const int n = first + threadIdx.x;
    const Kind kind = batch.kind(n);
    const bool finds_spare_place = short_prompts.add(kind == Kind::short_prompt) < spare_places;
    const bool is_prompt = kind == Kind::long_prompt || (kind == Kind::short_prompt && finds_spare_place);
    const bool is_decode = !is_prompt && kind != Kind::idle;
    const bool leads = lists.leader.places > 0 && kind == Kind::long_prompt &&
                       3 * batch.length(n) > 2 * static_cast<int64_t>(long_prompts_tokens);
    if (leads) list_prompt(batch, n, lists.leader, 0), has_leader = true;
    // Only bad offsets make more prompts than places.
    if (const int place = as_prompts.add(is_prompt && !leads); is_prompt && !leads && place < lists.prompts.places)
      list_prompt(batch, n, lists.prompts, place);
    if (const int place = as_decodes.add(is_decode); is_decode) lists.decodes.sequences[place] = n;
  }
  end_list(batch, lists.prompts, as_prompts.count());
  if (lists.leader.places > 0) end_list(batch, lists.leader, __syncthreads_count(has_leader));
  if (threadIdx.x == 0) *lists.decodes.counters = {.sequences = as_decodes.count(), .claimed = 0};
}

void launch_sort(const Call& call, const DeltaRule& op, const Lists& lists) {
  const auto in = call.inputs<DeltaRule>();
  const delta::Sizes s = delta::sizes_of(in);
  const Serving<TensorView> serving = serving_of(op, in);
  const Batch batch{Decodes(serving),
                    Offsets(in.cu_seqlens),
                    static_cast<int>(s.sequences),
                    s.tokens,
                    op.batch_invariant ? 0 : kMostDecodeTokens,
                    SlotCheckpoints(serving)};
  const int threads = std::min(ceil_div(batch.sequences, 32) * 32, kThreads);
  launch(sort_sequences, {.blocks = 1, .threads = threads, .starts_early = true}, call, batch, lists);
}

}  // namespace

Decision configure_mixed_batch(const Problem& problem, const Configure& configure_chunks) {
  const DeltaRule& op = problem.op<DeltaRule>();
  const delta::Sizes s = delta::sizes_of(problem.inputs<DeltaRule>());
  WorkspaceAllocator measured;
  const Lists unplaced(measured, op, s);
  std::vector<std::pair<Node, Launch>> chunks;
  int64_t chunks_bytes = 0;
  for (const PromptList& list : {unplaced.prompts, unplaced.leader}) {
    if (list.places == 0) continue;
    const Node node = list.with_prompts_alone(problem.nodes[0]);
    Decision decision = configure_chunks({.device = problem.device, .nodes = {&node, 1}});
    if (!std::holds_alternative<Launch>(decision)) return decision;
    chunks_bytes = std::max(chunks_bytes, chunks.emplace_back(node, std::get<Launch>(decision)).second.workspace_bytes);
  }

  LaunchListed decode = tiles_for_list(problem);
  const std::string detail = concat(chunks[0].second.detail, ", for up to ", unplaced.prompts.places, " prompts",
                                    chunks.size() > 1 ? ", and apart for the longest" : "",
                                    "; the other sequences token by token", decode ? "" : ", in any layout");
  if (!decode) decode = steps_for_list(problem);
  const auto run = [=](const Call& call) {
    WorkspaceAllocator workspace(call.workspace());
    const Lists lists(workspace, op, s);
    const Call::Locate locate = [&call](const Operand& x) {
      return x.buffer == kListBuffer ? TensorView(call.workspace() + x.offset, x) : call.view(x);
    };
    launch_sort(call, op, lists);
    for (const auto& [node, launch] : chunks)
      launch.run(Call({&node, 1}, locate, call.device(), call.workspace() + workspace.bytes(), call.stream()));
    decode(call, lists.decodes);
  };
  return Launch{.run = run, .workspace_bytes = measured.bytes() + chunks_bytes, .detail = detail};
}

}  // namespace verglas::gpu::delta_rule
