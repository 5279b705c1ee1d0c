// What the tiled decode kernel does not take.
#include "device/aligned_rows.h"
#include "device/delta_rule/decode/problem.cuh"
#include "ops/conv/sizes.h"
#include "ops/delta_rule/steps.h"

namespace verglas::gpu::delta_rule::decode {
namespace {

using Reason = std::optional<Refusal>;

bool is_in_quads(const Operand& states) { return !states || !states.stored || has_aligned_rows(states, 4); }

// Only the offset of a slot has 64 bits.
bool fits_32_bits(const Operand& x) {
  const bool is_states =
      x.name == "state_pool" || x.name == "initial_state" || x.name == "final_state" || x.name == "checkpoints";
  int64_t reach = 0;
  for (int axis = x.name == "draft_states" ? 2 : is_states ? 1 : 0; axis < x.rank(); ++axis)
    reach += std::abs(byte_stride(x, axis)) * x.shape[axis];
  return reach < INT32_MAX && std::ranges::all_of(x.shape, [](int64_t size) { return size < INT32_MAX; });
}

Reason refuse_delta_rule(const Problem& problem, int node) {
  const DeltaRule& op = problem.op<DeltaRule>(node);
  const auto in = problem.inputs<DeltaRule>(node);
  const delta::Sizes s = delta::sizes_of(in);
  if (s.key_size > kMostKeys) return refuse("K is above ", kMostKeys);
  if (delta::Steps(op, s).per_token() > 1) return refuse("a token has several updates or reads");
  if ((op.state_v_first ? s.key_size : s.value_size) % 4 != 0 || !is_in_quads(in.state_pool) ||
      !is_in_quads(in.initial_state) || !is_in_quads(in.draft_states) ||
      !is_in_quads(problem.outputs<DeltaRule>(node).final_state)) {
    return refuse("the rows of a state are not aligned groups of 4 consecutive elements");
  }
  return std::nullopt;
}

// Blocks do not wait for each other, so no op may read what an earlier one writes, but for the results passed on.
Reason refuse_other_dependencies(const Problem& problem) {
  std::vector<int> written;
  for (const Node& node : problem.nodes) {
    for (const Operand& x : node.inputs) {
      const bool is_passed_on = x.name == "q" || x.name == "k" || x.name == "v" || x.name == "x";
      if (x && !is_passed_on && std::ranges::count(written, x.buffer) > 0)
        return refuse(node.op.label(), "'s ", x.name, " is written by an earlier op");
    }
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      if (!node.inputs[i] || !node.op.writes(i)) continue;
      const auto is_same = [&](const Operand& x) { return x && x.buffer == node.inputs[i].buffer; };
      if (&node != problem.nodes.data() && std::ranges::any_of(problem.nodes[0].inputs, is_same))
        return refuse(node.op.label(), "'s ", node.inputs[i].name, " is read by an earlier op");
      written.push_back(node.inputs[i].buffer);
    }
    for (const Operand& x : node.outputs) written.push_back(x.buffer);
  }
  return std::nullopt;
}

// Whether q, k and v are all the channels of y, each with its heads one after another.
bool are_parts_of(const Operand& y, std::array<Operand, 3> parts) {
  std::ranges::sort(parts, {}, &Operand::offset);
  int64_t next = 0;
  for (const Operand& x : parts) {
    const int64_t size = x.shape[3], step = y.strides[2];
    Operand expected = y;
    expected.shape = {y.shape[0], y.shape[1], x.shape[2], size};
    expected.strides = {y.strides[0], y.strides[1], size * step, step};
    expected.offset += next * byte_stride(y, 2);
    if (!same_value(x, expected)) return false;
    next += x.shape[2] * size;
  }
  return next == y.shape[2];
}

Reason refuse_convolution(const Problem& problem) {
  const auto& op = problem.op<CausalConv1d>();
  const auto in = problem.inputs<CausalConv1d>();
  const Operand y = problem.outputs<CausalConv1d>().y;
  const auto delta = problem.inputs<DeltaRule>(1);
  const conv::Sizes s = conv::sizes_of(op, in);
  if (s.width > kMostTaps || s.state_length > kMostTaps)
    return refuse("the convolution or its state is wider than ", kMostTaps);
  if (in.seq_idx || in.cache_seqlens || serving_of(op, in).has_drafts() || serving_of(op, delta).has_drafts() ||
      in.checkpoint_offsets || delta.checkpoint_offsets)
    return refuse("it has no seq_idx, ring, speculation or checkpoint");
  if (y.elements() == 0) return refuse("there are no tokens");
  if (y.stored) return refuse("the convolution's y is needed outside the fused kernel");
  if (delta.q.shape != delta.k.shape || !are_parts_of(y, {delta.q, delta.k, delta.v}))
    return refuse("q, k and v are not consecutive channels that make up the convolution's y");
  const auto agree = [](const Operand& a, const Operand& b) { return a && b ? same_value(a, b) : !a && !b; };
  const auto slots = [](const Operand& pool) { return pool ? pool.shape[0] : -1; };
  if (!agree(in.cu_seqlens, delta.cu_seqlens) || !agree(in.state_indices, delta.state_indices) ||
      !agree(in.has_initial_state, delta.has_initial_state) || op.null_slot != problem.op<DeltaRule>(1).null_slot ||
      slots(in.state_pool) != slots(delta.state_pool)) {
    return refuse("the convolution and the delta rule differ in their sequences or slots");
  }
  return std::nullopt;
}

}  // namespace

Reason find_refusal(const Problem& problem) {
  const Chain chain(problem);
  if (Reason reason = refuse_delta_rule(problem, chain.delta)) return reason;
  if (Reason reason = chain.has_convolution ? refuse_convolution(problem) : std::nullopt) return reason;
  if (chain.has_norm) {
    const auto in = problem.inputs<RmsNorm>(chain.norm);
    if (!same_value(in.x, problem.outputs<DeltaRule>(chain.delta).o)) return refuse("the norm's x is not o");
    if (in.x.shape[3] > DeltaRule::kMaxHeadSize)
      return refuse("the norm needs a whole head in one block, and V is above ", DeltaRule::kMaxHeadSize);
    if (in.residual) return refuse("the norm has a residual");
    if (const RmsNorm& norm = problem.op<RmsNorm>(chain.norm); norm.group_size || !norm.norm_before_gate)
      return refuse("the norm has groups, or gates first");
  }
  for (const Node& node : problem.nodes) {
    for (const auto* operands : {&node.inputs, &node.outputs}) {
      const auto large = std::ranges::find_if_not(*operands, fits_32_bits);
      if (large != operands->end())
        return refuse(large->name, " is ", *large, ", which is too large for 32-bit offsets");
    }
  }
  return refuse_other_dependencies(problem);
}

}  // namespace verglas::gpu::delta_rule::decode
