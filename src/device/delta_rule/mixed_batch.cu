#include "device/block_scan.cuh"
#include "device/delta_rule/decodes.cuh"
#include "device/delta_rule/mixed_batch.cuh"
#include "device/launch.cuh"
#include "device/offsets.cuh"
#include "device/slots.cuh"
#include "host/workspace_allocator.h"
#include "ops/delta_rule/sizes.h"
#include "ops/draft_tree.h"
#include "ops/slot_checkpoints.h"

namespace verglas::gpu::delta_rule {
namespace {

constexpr int kThreads = 1024;
// The chunked kernels launch blocks and take workspace for each place in the list of prompts, used or not. So the list
// has one place for this many tokens of the call, which is enough for all longer sequences. Shorter prompts take the
// places that are left, and go token by token if there are too few.
constexpr int64_t kTokensPerPlace = 32;
// The chunked kernels see the list of prompts as operands of this buffer, which no graph has. Their offsets are in the
// workspace.
constexpr int kListBuffer = -3;

// The index operands of a call that has the prompts alone.
struct PromptList {
  int64_t places;
  longlong2* bounds;
  int64_t *slots, *checkpoint_offsets, *checkpoint_slots;
  bool* resumes;
};

struct Lists {
  PromptList prompts;
  DecodeList decodes;

  Lists(WorkspaceAllocator& workspace, int64_t places, int64_t sequences) : prompts{.places = places}, decodes{} {
    const auto allocate = [&]<class T>(T*& array, int64_t count, int64_t& offset) {
      offset = workspace.bytes();
      array = workspace.allocate<T>(count);
    };
    allocate(prompts.bounds, places + 1, offsets[0]);
    allocate(prompts.slots, places, offsets[1]);
    allocate(prompts.resumes, places, offsets[2]);
    allocate(prompts.checkpoint_offsets, places, offsets[3]);
    allocate(prompts.checkpoint_slots, places, offsets[4]);
    decodes = {workspace.allocate<DecodeList::Counters>(1), workspace.allocate<int>(sequences)};
  }

  /// The op's node, for a call that has the prompts alone.
  Node with_prompts_alone(Node node) const {
    const Device device = node.inputs[0].device;
    const auto listed = [&](int array, DType dtype, const Dims& shape) {
      return Operand{TensorSpec::contiguous(dtype, shape, device), {}, kListBuffer, offsets[array]};
    };
    auto in = detail::make_fields<DeltaRule::Inputs<Operand>>([&](int i) { return node.inputs[i]; });
    const int64_t places = prompts.places;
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

  /// Of the prompts' arrays, in the workspace.
  int64_t offsets[5] = {};
};

enum class Kind : uint8_t { idle, decode, short_prompt, long_prompt };

struct Batch {
  Offsets cu_seqlens;
  int sequences;
  int64_t tokens;
  /// With `batch_invariant` only drafts go token by token.
  int64_t most_decode_tokens, most_short_tokens;
  bool has_pool;
  Slots slots;
  DraftTree tree;
  SlotCheckpoints checkpoints;

  __device__ Kind kind(int n) const {
    if (n >= sequences) return Kind::idle;
    const auto [batch, begin, end] = cu_seqlens.sequence(n, tokens);
    const bool has_drafts = slots.has_drafts(n) || tree.row(n) >= 0;
    if (begin == end)
      return has_drafts || slots.slot(n) < 0 || (has_pool && slots.resumes(n)) ? Kind::idle : Kind::decode;
    if (has_drafts || end - begin <= most_decode_tokens) return Kind::decode;
    return end - begin <= most_short_tokens ? Kind::short_prompt : Kind::long_prompt;
  }
};

// Counts the sequences that pass a test, in their order. The whole block calls `add`, with a sequence for each thread.
class Counter {
 public:
  /// Returns how many passed before this thread's.
  __device__ int add(bool passes) {
    __shared__ int totals[32];
    const int before = count_ + block_scan<int>(passes, totals, [](int a, int b) { return a + b; }) - passes;
    count_ += __syncthreads_count(passes);
    return before;
  }
  __device__ int count() const { return count_; }

 private:
  int count_ = 0;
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
    sort_sequences(const __grid_constant__ Batch batch, PromptList prompts, DecodeList decodes) {
  await_previous_kernel();
  int64_t spare_places = prompts.places;
  for (int first = 0; first < batch.sequences; first += blockDim.x)
    spare_places -= __syncthreads_count(batch.kind(first + threadIdx.x) == Kind::long_prompt);

  Counter short_prompts, as_prompts, as_decodes;
  for (int first = 0; first < batch.sequences; first += blockDim.x) {
    const int n = first + threadIdx.x;
    const Kind kind = batch.kind(n);
    const bool finds_spare_place = short_prompts.add(kind == Kind::short_prompt) < spare_places;
    const bool is_prompt = kind == Kind::long_prompt || (kind == Kind::short_prompt && finds_spare_place);
    const bool is_decode = !is_prompt && kind != Kind::idle;
    // Only bad offsets make more prompts than places.
    if (const int place = as_prompts.add(is_prompt); is_prompt && place < prompts.places)
      list_prompt(batch, n, prompts, place);
    if (const int place = as_decodes.add(is_decode); is_decode) decodes.sequences[place] = n;
  }
  end_list(batch, prompts, as_prompts.count());
  if (threadIdx.x == 0) *decodes.counters = {.sequences = as_decodes.count(), .claimed = 0};
}

void launch_sort(const Call& call, const DeltaRule& op, const Lists& lists) {
  const auto in = call.inputs<DeltaRule>();
  const delta::Sizes s = delta::sizes_of(in);
  const Serving<TensorView> serving = serving_of(op, in);
  const Batch batch{.cu_seqlens = Offsets(in.cu_seqlens),
                    .sequences = static_cast<int>(s.sequences),
                    .tokens = s.tokens,
                    .most_decode_tokens = op.batch_invariant ? 0 : kMostDecodeTokens,
                    .most_short_tokens = kTokensPerPlace,
                    .has_pool = static_cast<bool>(in.state_pool),
                    .slots = Slots(serving),
                    .tree = DraftTree(serving),
                    .checkpoints = SlotCheckpoints(serving)};
  const int threads = std::min(ceil_div(batch.sequences, 32) * 32, kThreads);
  launch(sort_sequences, {.blocks = 1, .threads = threads, .starts_early = true}, call, batch, lists.prompts,
         lists.decodes);
}

}  // namespace

Decision configure_mixed_batch(const Problem& problem, const Configure& configure_chunks) {
  const DeltaRule& op = problem.op<DeltaRule>();
  const delta::Sizes s = delta::sizes_of(problem.inputs<DeltaRule>());
  const int64_t places = op.batch_invariant ? s.sequences : std::min(s.sequences, ceil_div(s.tokens, kTokensPerPlace));
  WorkspaceAllocator measured;
  const Node prompts = Lists(measured, places, s.sequences).with_prompts_alone(problem.nodes[0]);
  Decision decision = configure_chunks({.device = problem.device, .nodes = {&prompts, 1}});
  Launch* launch = std::get_if<Launch>(&decision);
  if (launch == nullptr) return decision;

  LaunchListed decode = tiles_for_list(problem);
  launch->detail +=
      concat(", for up to ", places, " prompts; the other sequences token by token", decode ? "" : ", in any layout");
  if (!decode) decode = steps_for_list(problem);
  launch->workspace_bytes += measured.bytes();
  launch->run = [=, run_chunks = std::move(launch->run)](const Call& call) {
    WorkspaceAllocator workspace(call.workspace());
    const Lists lists(workspace, places, s.sequences);
    const Call::Locate locate = [&call](const Operand& x) {
      return x.buffer == kListBuffer ? TensorView(call.workspace() + x.offset, x) : call.view(x);
    };
    launch_sort(call, op, lists);
    run_chunks(Call({&prompts, 1}, locate, call.device(), call.workspace() + workspace.bytes(), call.stream()));
    decode(call, lists.decodes);
  };
  return decision;
}

}  // namespace verglas::gpu::delta_rule
