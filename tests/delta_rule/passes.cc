#include "delta_rule/passes.h"

#include <deque>

#include "ops/delta_rule/sizes.h"
#include "support/crowded.h"

namespace verglas::test {

std::unique_ptr<Execution> execute(const Target& target, Pass pass, const Sample& sample, const Arrays& into) {
  if (pass == Pass::forward) return execute(target, sample.op, sample.in, outputs_of<DeltaRule>(into));
  auto in = delta::shared_inputs<DeltaRuleBackward>(sample.in);
  in.d_o = sample.d_o;
  in.d_final_state = sample.d_final_state;
  return execute(target, DeltaRuleBackward{sample.op}, in, outputs_of<DeltaRuleBackward>(into));
}

const Arrays& DeltaRulePass::expected(Sample sample) {
  // The targets of a test run one after the other, and share these.
  static std::pair<std::string, Pass> owner;
  static std::deque<Arrays> results;
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  if (const std::pair test(name.substr(0, name.find('/')), pass()); test != owner) {
    owner = test;
    results.clear();
  }
  if (asked_ == results.size()) {
    for (Array* x : sample.all()) {
      if (x != &sample.in.cu_seqlens) *x = x->to(DType::float32);
    }
    results.push_back(execute(reference(), pass(), sample)->run());
  }
  return results.at(asked_++);
}

void DeltaRulePass::expect_close(const Sample& sample, const Arrays& actual, const Arrays& wanted,
                                 const Bounds& bounds) {
  ASSERT_EQ(actual.size(), wanted.size());
  for (const auto& [name, x] : actual) {
    double bound = bounds.gate_gradient;
    if (!name.starts_with("d_")) bound = bounds.output;
    if (name == "d_q" || name == "d_k" || name == "d_v" || name == "d_initial_state") bound = bounds.gradient;
    if (sample.in.q.dtype == DType::float32 && x.dtype == DType::float32) {
      bound = target().device.type == DeviceType::cpu ? 1e-4 : 1e-3;
    }
    // Under steep gates the right answer can be too small for float16.
    const Array right = x.dtype == DType::float16 ? wanted.at(name).to(x.dtype) : wanted.at(name);
    EXPECT_LE(relative_error(x, right), bound) << name << " of " << sample;
  }
}

Arrays sequence_of(const Arrays& outputs, const Sample& sample, int64_t n) {
  const int64_t tokens = sample.in.q.shape[1];
  const auto [batch, begin, end] = host::sequence_at(sample.in.cu_seqlens, n, tokens);
  Arrays parts;
  for (const auto& [name, x] : outputs) {
    if (x.rank() > 2) parts[name] = name.ends_with("state") ? x.slice(0, n, n + 1) : token_slice(x, begin, end, tokens);
  }
  return parts;
}

INSTANTIATE_TEST_SUITE_P(, DeltaRulePass,
                         testing::Combine(testing::Values(Pass::forward, Pass::backward),
                                          testing::ValuesIn(all_and_crowded_targets())),
                         [](const auto& info) {
                           return concat(std::get<0>(info.param) == Pass::forward ? "forward_" : "backward_",
                                         std::get<1>(info.param));
                         });

}  // namespace verglas::test
