// A backward pass that is given `saved_states` has the results of one that is not.
#include <gmock/gmock.h>

#include "delta_rule/passes.h"
#include "ops/delta_rule/sizes.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;

Array saved_by(const Target& target, Sample s) {
  s.op.output_saved_states = true;
  return run(target, s.op, s.in).saved_states;
}

std::unique_ptr<Execution> backward(const Target& target, const Sample& s, const Array& saved_states) {
  auto in = delta::shared_inputs<DeltaRuleBackward>(s.in);
  in.d_o = s.d_o;
  in.d_final_state = s.d_final_state;
  in.saved_states = saved_states;
  return execute(target, DeltaRuleBackward{s.op}, in);
}

class SavedStates : public TargetTest {
 protected:
  static bool is_hopper() { return target().name == "hopper"; }
};

TEST_P(SavedStates, GiveTheSameBits) {
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}, {kGdn2, DType::float16}, {kGdp}}) {
    const Shape plain{.batch = 2, .tokens = 128, .key_size = 96, .value_size = 72};
    const Shape packed{.tokens = 1200, .offsets = {5, 1190}, .v_heads = 1, .with_states = false};
    Shape crowded{.tokens = 256, .offsets = {0, 70, 70}, .with_states = false};
    while (crowded.offsets.back() < 240) crowded.offsets.push_back(crowded.offsets.back() + 13);
    for (const auto& [shape, saved] : {std::pair{plain, "states"}, {packed, "states"}, {crowded, "updates"}}) {
      Sample s(flavour, shape);
      if (shape.batch == 2) s.use_raw_gates();
      const auto execution = backward(target(), s, saved_by(target(), s));
      if (is_hopper()) {
        EXPECT_THAT(execution->plan().steps()[0].detail, HasSubstr(concat("from saved ", saved))) << s;
      }
      const Arrays recomputed = backward(target(), s, {})->run();
      for (const auto& [name, x] : execution->run())
        EXPECT_EQ(x.values(), recomputed.at(name).values()) << name << " of " << s;
    }
  }
}

// Shapes for which a backward pass that recomputes shares out its scans differently.
TEST_P(SavedStates, GiveTheSameBitsWithAnyProducer) {
  if (!is_hopper()) GTEST_SKIP() << "only `hopper` reads them";
  const Shape overlapped{.tokens = 800, .k_heads = 2, .v_heads = 2}, many{.tokens = 128, .k_heads = 10, .v_heads = 100};
  const Shape uneven{
      .tokens = 2560, .offsets = {0, 1000, 1100, 2560}, .k_heads = 8, .v_heads = 16, .with_states = false};
  for (const Flavour flavour : {Flavour{}, {kGdn, DType::float16}, {kKda}}) {
    for (const Shape& shape : {overlapped, many, uneven}) {
      Sample s(flavour, shape);
      s.use_raw_gates();
      const Arrays recomputed = backward(target(), s, {})->run();
      const Arrays from_saved = backward(target(), s, saved_by(target(), s))->run();
      for (const auto& [name, x] : from_saved)
        EXPECT_TRUE(x.values() == recomputed.at(name).values()) << name << " of " << s;
    }
  }
}

TEST_P(SavedStates, OfTheWrongSizeAreRefused) {
  const Sample s({}, {});
  EXPECT_THAT([&] { backward(target(), s, Array::empty(DType::uint8, {64})); },
              testing::ThrowsMessage<InvalidArgument>(HasSubstr("saved_states")));
}

TEST_P(SavedStates, FromAnotherEngineNeverGivePlausibleGradients) {
  if (!is_hopper()) GTEST_SKIP() << "only `hopper` reads them";
  for (const Flavour flavour : {Flavour{}, {kKda}, {kGdn2}}) {
    const Sample s(flavour, {.tokens = 128});
    const Arrays gradients = backward(target(), s, saved_by(targets_of({"cuda"}).at(0), s))->run();
    for (const char* name : {"d_k", "d_v"})
      EXPECT_THAT(gradients.at(name).values(), testing::Each(testing::IsNan())) << s;
  }
}

INSTANTIATE_TEST_SUITE_P(, SavedStates, testing::ValuesIn(targets_of({"cuda", "hopper"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
