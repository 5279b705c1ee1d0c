// The forward pass and the segment summaries.
#include "engines/reference/delta_rule/recurrence.h"
#include "engines/reference/engine.h"
#include "ops/places.h"

namespace verglas::reference {
namespace delta_rule {
namespace {

// Calls `body(recurrence, n)` for each value head of each sequence n.
template <class Body>
void for_each_head(const DeltaRule& op, const Inputs& in, Body body) {
  const delta::Sizes s = delta::sizes_of(in);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int64_t n = 0; n < s.sequences; ++n) {
    for (int64_t head = 0; head < s.v_heads; ++head) body(Recurrence(op, in, n, head), n);
  }
}

void forward(const DeltaRule& op, const Inputs& in, const DeltaRule::Outputs<TensorView>& out) {
  host::fill(out.o, 0);
  for_each_head(op, in, [&](const Recurrence& r, int64_t n) {
    const Places places(op, in, in.q.shape[1], out.final_state, n);
    if (places.is_padding()) return;
    State state;
    const auto load_before = [&](int64_t token) {
      if (const auto place = places.before(token)) state = r.load_state(place->states, place->slot);
    };
    const auto store = [&](const Places::Place& place) { r.store_state(state, place.states, place.slot); };
    load_before(0);
    for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) {
      if (t > r.sequence.begin) load_before(t - r.sequence.begin);
      r.advance(state, t);
      for (int64_t out_head = r.head * r.readers; out_head < (r.head + 1) * r.readers; ++out_head) {
        const Vector o = r.read(state, t, out_head);
        for (int64_t j = 0; j < r.sizes.value_size; ++j) host::put(out.o, o[j], r.sequence.batch, t, out_head, j);
      }
      store(places.after(t + 1 - r.sequence.begin));
    }
    store(places.final());
  });
}

void summary(const DeltaRule& op, const DeltaRuleSummary::Inputs<TensorView>& in,
             const DeltaRuleSummary::Outputs<TensorView>& out) {
  for_each_head(op, delta::shared_inputs(in), [&](const Recurrence& r, int64_t n) {
    State state = r.load_state({}, n);
    State transition(r.sizes.key_size, Vector(r.sizes.key_size));
    for (int64_t i = 0; i < r.sizes.key_size; ++i) transition[i][i] = 1;
    for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) {
      r.advance(state, t);
      r.advance(transition, t, false);
    }
    r.store_state(state, out.state, n);
    r.store_state(transition, out.transition, n);
  });
}

void summary_backward(const DeltaRule& op, const DeltaRuleSummaryBackward::Inputs<TensorView>& in,
                      const DeltaRuleSummaryBackward::Outputs<TensorView>& out) {
  auto inputs = delta::shared_inputs<DeltaRuleBackward>(in);
  inputs.d_o = in.d_o;
  backward(op, inputs, {.d_initial_state = out.d_state});
}

}  // namespace
}  // namespace delta_rule

void add_delta_rule(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<DeltaRule>(delta_rule::forward));
  kernels.push_back(kernel_of<DeltaRuleBackward>(delta_rule::backward));
  kernels.push_back(kernel_of<DeltaRuleSummary>(delta_rule::summary));
  kernels.push_back(kernel_of<DeltaRuleSummaryBackward>(delta_rule::summary_backward));
}

}  // namespace verglas::reference
