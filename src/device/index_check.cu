#include "device/index_check.cuh"
#include "device/index_screen.cuh"
#include "device/launch.cuh"
#include "device/runtime.h"

namespace verglas::gpu {
namespace {

// The backward pass of the delta rule writes the most tensors.
using CallCheck = IndexCheck<9, rules::AllRules>;

constexpr int kThreads = 256;
// A larger pool takes several passes.
constexpr int kSlotsAtOnce = 1 << 16;

// A bit for each slot. Slots that are kSlotsAtOnce apart share one.
class TakenSlots {
 public:
  // The whole block calls this.
  __device__ void clear() {
    for (int i = threadIdx.x; i < kSlotsAtOnce / 128; i += kThreads) reinterpret_cast<uint4*>(words_)[i] = {};
    __syncthreads();
  }

  // Returns whether it was taken already.
  __device__ bool take(int64_t slot) {
    const uint32_t number = static_cast<uint32_t>(slot) % kSlotsAtOnce, bit = 1U << number % 32;
    return (atomicOr(&words_[number / 32], bit) & bit) != 0;
  }

 private:
  alignas(16) uint32_t words_[kSlotsAtOnce / 32];
};

// If no thread finds a reason for it, the indices are good.
__device__ bool suspects_fault(const Screen& screen, const rules::Rules& rules, TakenSlots& taken) {
  const rules::Slots& slots = rules.slots;
  bool suspects = screen.count() == 0;
  taken.clear();
#pragma unroll 1
  for (int n = threadIdx.x; n < screen.count(); n += kThreads) {
    const Screen::Entry entry = screen.read(n);
    suspects |= screen.has_bad_offsets(entry) || (screen.is_live(entry.slot) && taken.take(entry.slot));
    if (__builtin_expect(!screen.has_drafts() || n >= slots.sequences, 1)) continue;
    suspects |= static_cast<bool>(slots.check_accepted(n, rules.offsets));
#pragma unroll 1
    for (int column = 1; column < slots.indices.columns; ++column) {
      const int64_t slot = slots.slot(n, column);
      suspects |= slots.is_live(slot) && taken.take(slot);
    }
  }
  return suspects;
}

__device__ bool finds_shared_slot(const rules::Slots& slots, TakenSlots& taken) {
  bool is_shared = false;
  for (int64_t first = 0; slots.indices.rows > 1 && first < slots.pool_slots; first += kSlotsAtOnce) {
    taken.clear();
    for (int64_t n = threadIdx.x; n < slots.indices.rows; n += kThreads) {
      for (int64_t column = 0; column < slots.indices.columns; ++column) {
        const int64_t slot = slots.indices.at(n, column);
        const bool is_in_pass = slots.is_live(slot) && first <= slot && slot < first + kSlotsAtOnce;
        is_shared |= is_in_pass && !slots.has(n, column, slot) && taken.take(slot);
      }
    }
    __syncthreads();
  }
  return is_shared;
}

__device__ __noinline__ bool is_any_broken(const rules::AllRules& rules, TakenSlots& taken) {
  bool found = false;
  const int64_t entries = rules.slots.entries();
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < rules.count() - entries; i += kThreads)
    found |= static_cast<bool>(rules.check(i < rules.offsets.count() ? i : i + entries));
  return __syncthreads_or(finds_shared_slot(rules.slots, taken) || found) != 0;
}

__device__ __noinline__ bool finds_fault_in_sequences(const rules::AllRules& rules) {
  bool found = false;
#pragma unroll 1
  for (int64_t n = threadIdx.x; n < rules.sequence_checks(); n += kThreads)
    found |= static_cast<bool>(rules.check_sequence(n));
  return found;
}

// The sequences' checkpoints in the pool, and their rows of `draft_states`.
__device__ __noinline__ void poison_other_states(const CallCheck& check, const Region& first_row) {
  const rules::AllRules& rules = check.rules;
#pragma unroll 1
  for (int64_t n = 0; n < rules.sequence_checks(); ++n) {
    if (rules.is_padding(n)) continue;
    for (int i = 0; i < check.written_count && rules.checkpoints.offset(n) != 0; ++i) {
      const int64_t slot = rules.checkpoints.slot(n);
      if (check.written[i].leading == Leading::slots) poison(check.written[i], {slot, slot + 1});
    }
    Region row = first_row;
    row.data += rules.tree.row(n) * rules.tree.row_bytes;
    for (int64_t t = 0; rules.tree.row(n) >= 0 && t < rules.tree.length; ++t) poison(row, {t, t + 1});
  }
}

// It starts only once one of the op's kernels has itself waited, so the indices are final while they still run.
__global__ void __launch_bounds__(kThreads) check_indices(const Screen screen, const __grid_constant__ CallCheck check,
                                                          const __grid_constant__ Region first_draft_row) {
  __shared__ TakenSlots taken;
  // The next kernel starts as early as it would have without this one.
  let_next_kernel_start();
  bool suspects = suspects_fault(screen, check.rules, taken);
  if (check.rules.sequence_checks() > 0) suspects |= finds_fault_in_sequences(check.rules);
  const bool is_suspect = __syncthreads_or(suspects) != 0;
  const bool is_broken = is_suspect && is_any_broken(check.rules, taken);
  await_previous_kernel();
  if (!is_broken) return;
  fail_call(check);
  poison_other_states(check, first_draft_row);
}

Leading leading_axis_of(const Operand& x) {
  return x.name == "state_pool" ? Leading::slots : x.name == "final_state" ? Leading::sequences : Leading::other;
}

auto operands_of(rules::AllRules& rules) {
  return std::array{&rules.offsets.values,      &rules.slots.indices, &rules.slots.accepted,
                    &rules.data.values,         &rules.scales.values, &rules.checkpoints.offsets,
                    &rules.checkpoints.indices, &rules.tree.indices,  &rules.tree.parents};
}

// A lone sequence has no one to share a slot with.
bool can_break(const rules::AllRules& rules) {
  return rules.slots.sequences > 1 || rules.count() > rules.slots.entries();
}

// With nothing to write an op may launch nothing, and the kernel before the check is then someone else's.
bool surely_launches(std::span<const Node> nodes) {
  return std::ranges::any_of(nodes.back().outputs, [](const Operand& x) { return x && x.elements() > 0; });
}

void append_check(Launch& given, std::span<const Node> nodes) {
  PlannedCheck check(nodes);
  if (!check) return;
  const Grid grid{.blocks = 1, .threads = kThreads, .starts_early = surely_launches(nodes)};
  const auto found = std::ranges::find(nodes[0].inputs, "draft_states", &Operand::name);
  const Operand draft_states = found != nodes[0].inputs.end() ? *found : Operand{};
  given.run = [run = std::move(given.run), check = std::move(check), grid, draft_states](const Call& call) {
    run(call);
    CallCheck bound;
    check.bind(call, bound);
    const TensorView row = draft_states ? draft_row(call.view(draft_states)) : TensorView{};
    Region first_draft_row(row);
    first_draft_row.data = row.as<std::byte>();
    launch(check_indices, grid, call, Screen::covers(bound.rules) ? Screen(bound.rules) : Screen(), bound,
           first_draft_row);
  };
  given.checks_indices = true;
}

}  // namespace

PlannedCheck::PlannedCheck(std::span<const Node> nodes)
    : rules_(rules::rules_of(nodes[0].op, [&](int i) { return TensorView(nullptr, nodes[0].inputs[i]); })),
      op_(nodes[0].op.label()) {
  const Node& first = nodes[0];
  std::ranges::transform(operands_of(rules_), inputs_.begin(), [&](const IndexValues* x) {
    if (x->rows == 0) return -1;
    const auto input = std::ranges::find(first.inputs, x->name, &Operand::name) - first.inputs.begin();
    is_needed_ |= !first.is_computed[input] && can_break(rules_);
    return static_cast<int>(input);
  });
  if (!is_needed_) return;
  const auto add = [&](const Operand& x) {
    // `draft_states` has too many axes for a region, and `check_indices` takes it row by row.
    if (!x || !x.stored || x.name == "draft_states" || !can_be_poisoned(x.dtype)) return;
    require<std::logic_error>(x.rank() <= Region::kRank, x.name, " has too many axes to be poisoned");
    written_.emplace_back(x, Written{Region(x), leading_axis_of(x)});
  };
  for (const Node& node : nodes) {
    std::ranges::for_each(node.outputs, add);
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (node.inputs[i] && node.op.writes(i)) add(node.inputs[i]);
    }
  }
}

rules::AllRules PlannedCheck::bind_rules(const Call& call) const {
  const Node& first = call.nodes()[0];
  const auto input = [&](int i) { return call.view(first.inputs[i]); };
  // The alignment that addresses need is that of another operand in this call.
  if (rules_.data.count() > 0) return rules::rules_of(first.op, input);
  rules::AllRules bound = rules_;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (inputs_[i] >= 0) operands_of(bound)[i]->data = input(inputs_[i]).data;
  }
  return bound;
}

void PlannedCheck::bind_written(const Call& call, std::span<Written> targets) const {
  require<std::logic_error>(written_.size() <= targets.size(), "the check has no room for all that the call writes");
  for (size_t i = 0; i < written_.size(); ++i) {
    targets[i] = written_[i].second;
    targets[i].data = call.view(written_[i].first).as<std::byte>();
  }
}

Engine with_index_checks(Engine engine) {
  for (Kernel& kernel : engine.kernels) {
    kernel.configure = [configure = std::move(kernel.configure)](const Problem& problem) {
      Decision decision = configure(problem);
      Launch* chosen = std::get_if<Launch>(&decision);
      if (chosen != nullptr && !chosen->checks_indices) append_check(*chosen, problem.nodes);
      return decision;
    };
  }
  return engine;
}

}  // namespace verglas::gpu
