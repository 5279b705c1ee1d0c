#include "device/delta_rule/decodes.cuh"
#include "device/delta_rule/mixed_batch.cuh"
#include "device/offsets.cuh"
#include "ops/delta_rule/sizes.h"
#include "ops/serving.h"
#include "verglas/ops/causal_conv1d.h"
#include "verglas/ops/rms_norm.h"

namespace verglas::gpu::delta_rule {
namespace {

std::optional<Refusal> refuse_many_states(const delta::Sizes& s) {
  constexpr int64_t kMostStates = INT32_MAX / (DeltaRule::kMaxValueSize / 16);
  if ((s.sequences + 2) * s.v_heads <= kMostStates) return {};
  return refuse("the call has ", s.sequences * s.v_heads, " states, but a launch holds fewer than ", kMostStates);
}

}  // namespace

Route route_of(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in) {
  const delta::Sizes s = delta::sizes_of(in);
  const bool has_drafts = serving_of(op, in).has_drafts();
  if (lists_prompts(in.cu_seqlens) || (op.batch_invariant && !has_drafts)) return Route::chunks;
  if (!in.cu_seqlens || s.sequences == 0 || s.tokens == 0)
    return has_drafts || delta::is_mostly_decodes(s) ? Route::tokens : Route::chunks;
  if (takes_all_as_decodes(op, in, {s.sequences, s.tokens})) return Route::tokens;
  const bool may_have_decodes = has_drafts || delta::is_mostly_decodes(s) || (in.state_pool && s.sequences > 1);
  return may_have_decodes ? Route::by_sequence : Route::chunks;
}

std::optional<Refusal> refuse_unless_decode(const Problem& problem, int node) {
  const DeltaRule& op = problem.op<DeltaRule>(node);
  const auto in = problem.inputs<DeltaRule>(node);
  const Route route = route_of(op, in);
  if (route == Route::chunks && op.batch_invariant)
    return refuse("with batch_invariant the kernel must not depend on the lengths");
  if (route == Route::chunks) return refuse("the sequences average more than ", kMostDecodeTokens, " tokens");
  if (route == Route::by_sequence && (!problem.is_chosen || in.checkpoint_offsets || op.batch_invariant))
    return refuse("there may be prompts among the sequences");
  return refuse_many_states(delta::sizes_of(in));
}

Decision configure_chunks_or_mixed(const Problem& problem, const Configure& configure_chunks) {
  const DeltaRule& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  if (route_of(op, in) == Route::by_sequence) {
    if (const auto refusal = refuse_many_states(delta::sizes_of(in))) return *refusal;
    return configure_mixed_batch(problem, configure_chunks);
  }
  if (serving_of(op, in).has_drafts()) return refuse("it has no state after each speculative token");
  return configure_chunks(problem);
}

void add_decode_kernels(std::vector<Kernel>& kernels) {
  kernels.push_back({"decode_step", {CausalConv1d::kName, DeltaRule::kName, RmsNorm::kName}, configure_tiles, true});
  kernels.push_back({"conv_delta_rule_decode", {CausalConv1d::kName, DeltaRule::kName}, configure_tiles, true});
  kernels.push_back({"delta_rule_decode_norm", {DeltaRule::kName, RmsNorm::kName}, configure_tiles, true});
  kernels.push_back({"delta_rule_decode", {DeltaRule::kName}, configure_tiles});
  kernels.push_back({"delta_rule_steps", {DeltaRule::kName}, configure_steps});
}

}  // namespace verglas::gpu::delta_rule
