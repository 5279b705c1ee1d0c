// Every op on seeded random calls, valid and not. Each gives `reference`'s results, or an error that names the op.
#include <gmock/gmock.h>

#include <cmath>

#include "property/cases.h"

namespace verglas::test {
namespace {

// VERGLAS_TEST_SEEDS sets another number.
int64_t seeds() {
  const char* wanted = std::getenv("VERGLAS_TEST_SEEDS");
  return wanted != nullptr ? std::strtoll(wanted, nullptr, 10) : 12;
}

struct Outcome {
  /// The outputs, and the inputs that the op writes.
  Arrays results;
  /// The message of an InvalidArgument.
  std::string error;
};

Outcome attempt(const Target& target, Case call) {
  Outcome outcome;
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (Array& x = call.inputs[i]; x && call.op.writes(i))
      outcome.results[std::string(call.op.input_names()[i])] = x = x.with_strides(x.strides);
  }
  try {
    const auto execution = execute(target, call.op, call.inputs, std::vector<Array>(call.op.output_names().size()));
    for (const auto& [name, x] : execution->run()) outcome.results[name] = x;
  } catch (const InvalidArgument& error) {
    outcome.error = error.what();
  }
  return outcome;
}

// It follows from the coarsest dtype that the call has, since ops round between their stages.
double tolerance_of(const Case& call, const Arrays& results, const Target& target) {
  std::vector<Array> arrays = call.inputs;
  for (const auto& [name, x] : results) arrays.push_back(x);
  const auto has = [&](DType dtype) { return std::ranges::count(arrays, dtype, &Array::dtype) > 0; };
  if (has(DType::bfloat16)) return 0.02;
  return has(DType::float16) || target.device.type == DeviceType::cuda ? 0.004 : 1e-4;
}

// The inputs are near 1, so that is the least scale of an error, however small a result happens to be.
void expect_near(const Array& actual, const Array& expected, double tolerance) {
  if (expected.dtype < DType::float16 || expected.dtype > DType::float32) {
    EXPECT_TRUE(same_bits(actual, expected));
    return;
  }
  ASSERT_EQ(actual.shape, expected.shape);
  const std::vector<double> got = actual.values(), wanted = expected.values();
  double difference = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(wanted[i])) continue;
    difference += std::pow(got[i] - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  EXPECT_LE(std::sqrt(difference), tolerance * std::sqrt(std::max(size, static_cast<double>(got.size()))));
}

void expect_same_outcome(const Target& target, const Case& call, const Outcome& expected) {
  const Outcome actual = attempt(target, call);
  ASSERT_EQ(actual.error, expected.error);
  // After a bad index a GPU has poisoned what the op writes in place.
  if (target.device.type == DeviceType::cuda && !expected.error.empty()) return;
  const double tolerance = tolerance_of(call, expected.results, target);
  for (const auto& [name, x] : expected.results) {
    SCOPED_TRACE(name);
    expect_near(actual.results.at(name), x, tolerance);
  }
}

std::string describe(const Case& call, int64_t seed) {
  std::string text = concat(call.op.label(), ", seed ", seed);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.inputs[i])
      text += concat("\n  ", call.op.input_names()[i], ": ", static_cast<const TensorSpec&>(call.inputs[i]));
  }
  return text;
}

class RandomCalls : public TargetTest {
 protected:
  // These tests draw from every op, dtype and layout, and so expect any of hopper's refusals.
  RandomCalls() { allow_fallback({"hopper/", "no kernel for"}); }
};

TEST_P(RandomCalls, ValidOnesMatchTheReference) {
  for (const Op& op : builtin_ops()) {
    for (int64_t seed = 0; seed < seeds(); ++seed) {
      Draw draw(seed);
      Case call = make_case(op.name(), draw);
      rearrange(call, draw);
      SCOPED_TRACE(describe(call, seed));
      const Outcome expected = attempt(reference(), call);
      EXPECT_EQ(expected.error, "");
      expect_same_outcome(target(), call, expected);
    }
  }
}

TEST_P(RandomCalls, ChangedOnesMatchItOrRaiseANamedError) {
  for (const Op& op : builtin_ops()) {
    int64_t refused = 0;
    for (int64_t seed = 0; seed < 2 * seeds(); ++seed) {
      Draw draw(seed);
      Case call = make_case(op.name(), draw);
      rearrange(call, draw);
      std::string change;
      try {
        change = mutate(call, draw);
      } catch (const InvalidArgument& error) {
        EXPECT_THAT(error.what(), testing::HasSubstr(call.op.label()));
        continue;
      }
      SCOPED_TRACE(concat(describe(call, seed), "\n  changed: ", change));
      const Outcome expected = attempt(reference(), call);
      if (!expected.error.empty()) {
        // An op that expands into others may leave the check to one of those.
        EXPECT_THAT(expected.error, testing::ContainsRegex("^[a-z_0-9]+: "));
        ++refused;
      }
      expect_same_outcome(target(), call, expected);
    }
    EXPECT_GT(refused, 0) << op.name();
  }
}

TEST_P(RandomCalls, AWildValueInAnyIndexMeansTheSameEverywhere) {
  for (const Op& op : builtin_ops()) {
    for (int64_t seed = 0; seed < seeds(); ++seed) {
      Draw draw(seed);
      const Case valid = make_case(op.name(), draw);
      for (size_t i = 0; i < valid.inputs.size(); ++i) {
        if (!has_indices(valid.inputs[i])) continue;
        Case call = valid;
        call.inputs[i] = with_a_wild_index(call.inputs[i], draw);
        rearrange(call, draw);
        SCOPED_TRACE(concat(describe(call, seed), "\n  changed: ", op.input_names()[i]));
        expect_same_outcome(target(), call, attempt(reference(), call));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomCalls, testing::ValuesIn(all_targets()), testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
