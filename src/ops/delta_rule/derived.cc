// The backward and summary ops. They leave the checks on the inputs they share to the forward op.
#include "ops/check.h"
#include "ops/delta_rule/label.h"
#include "ops/delta_rule/saved_states.h"
#include "ops/delta_rule/sizes.h"

namespace verglas {
namespace {

template <class Inputs>
delta::Sizes check_shared(const DeltaRule& op, const Inputs& in) {
  require(!op.null_slot && !op.checkpoint_every_n_tokens,
          "null_slot and checkpoint_every_n_tokens are for the forward op alone");
  const TensorSpec o = op.infer(delta::shared_inputs(in)).o;
  if constexpr (requires { in.d_o; }) {
    require_shape(in.d_o, "o's", o.shape);
    require_same_dtype(in.d_o, in.v);
  }
  return delta::sizes_of(in);
}

TensorSpec float_state(const DeltaRule& op, const delta::Sizes& sizes, Device device) {
  return TensorSpec::contiguous(DType::float32, delta::state_shape(op, sizes), device);
}

}  // namespace

std::string_view DeltaRuleBackward::label() const { return delta::label_of(*this); }

DeltaRuleBackward::Outputs<TensorSpec> DeltaRuleBackward::infer(const Inputs<Operand>& in) const {
  const delta::Sizes sizes = check_shared(*this, in);
  if (in.d_final_state) require_shape(in.d_final_state, "a state's", delta::state_shape(*this, sizes));
  require_float(in.d_final_state);
  if (in.saved_states) {
    require_shape(in.saved_states, "the forward op's",
                  delta::saved_states_spec(*this, sizes, static_cast<bool>(in.cu_seqlens), in.v).shape);
    require_dtype(in.saved_states, {DType::uint8});
    require(in.saved_states.is_contiguous(), "saved_states has strides ", in.saved_states.strides,
            ", but it must be contiguous");
  }
  return {dense_like(in.q),     dense_like(in.k),      dense_like(in.v), dense_like(in.g),
          dense_like(in.beta),  dense_like(in.b),      dense_like(in.w), dense_like(in.initial_state),
          dense_like(in.A_log), dense_like(in.dt_bias)};
}

void DeltaRuleBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  DeltaRule::check_indices(delta::shared_inputs(in), read);
}

std::string_view DeltaRuleSummary::label() const { return delta::label_of(*this); }

DeltaRuleSummary::Outputs<TensorSpec> DeltaRuleSummary::infer(const Inputs<Operand>& in) const {
  const delta::Sizes sizes = check_shared(*this, in);
  delta::Sizes square = sizes;
  square.value_size = sizes.key_size;
  return {.transition = float_state(*this, square, in.q.device), .state = float_state(*this, sizes, in.q.device)};
}

void DeltaRuleSummary::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  DeltaRule::check_indices(delta::shared_inputs(in), read);
}

std::string_view DeltaRuleSummaryBackward::label() const { return delta::label_of(*this); }

DeltaRuleSummaryBackward::Outputs<TensorSpec> DeltaRuleSummaryBackward::infer(const Inputs<Operand>& in) const {
  return {.d_state = float_state(*this, check_shared(*this, in), in.q.device)};
}

void DeltaRuleSummaryBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  DeltaRule::check_indices(delta::shared_inputs(in), read);
}

}  // namespace verglas
