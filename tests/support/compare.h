// Checks one op on a target against `reference`.
#pragma once

#include <gmock/gmock.h>

#include "support/run.h"

namespace verglas::test {

/// The error of a result that is computed in float32 and then rounded once or twice to `dtype`.
inline double rounding_tolerance(DType dtype) {
  return dtype == DType::bfloat16 ? 5e-3 : dtype == DType::float16 ? 7e-4 : 1e-5;
}

/// Each output is present in both or in neither, and differs by no more than its dtype's rounding.
template <OpDeclaration O>
void expect_close(const OutputArrays<O>& actual, const OutputArrays<O>& expected) {
  const auto got = detail::list_fields<Array>(actual), wanted = detail::list_fields<Array>(expected);
  for (size_t i = 0; i < got.size(); ++i) {
    SCOPED_TRACE(detail::schema_of<O>().outputs[i]);
    ASSERT_EQ(got[i].dtype, wanted[i].dtype);
    EXPECT_LE(got[i] ? relative_error(got[i], wanted[i]) : 0, rounding_tolerance(got[i].dtype));
  }
}

template <OpDeclaration O>
void expect_matches_reference(const Target& target, const O& op, const InputArrays<O>& inputs) {
  expect_close<O>(run(target, op, inputs), run(reference(), op, inputs));
}

/// The same, with every input and output in a random layout.
template <OpDeclaration O>
void expect_matches_when_scattered(const Target& target, const O& op, InputArrays<O> inputs, Random& random) {
  const OutputArrays<O> expected = run(reference(), op, inputs);
  OutputArrays<O> into = expected;
  const auto scatter = [&](Array& x) { x = x ? random.scattered(x) : x; };
  const auto poison = [&](Array& x) { x = x ? random.scattered(Array::empty(x.dtype, x.shape)) : x; };
  std::apply([&](auto&... x) { (scatter(x), ...); }, inputs.fields());
  std::apply([&](auto&... x) { (poison(x), ...); }, into.fields());
  expect_close<O>(run(target, op, inputs, into), expected);
}

template <OpDeclaration O>
void expect_same_bits_in_twenty_runs(const Target& target, const O& op, const InputArrays<O>& inputs) {
  const auto execution = execute(target, op, inputs);
  Arrays first;
  for (const auto& [name, array] : execution->run()) first[name] = array.to(array.dtype);
  for (int repeat = 1; repeat < 20; ++repeat) {
    for (const auto& [name, array] : execution->run()) ASSERT_TRUE(same_bits(array, first[name])) << name;
  }
}

/// The op refuses its inputs with an `Error` whose message contains `message`.
template <class Error = InvalidArgument, OpDeclaration O>
void expect_refused(const O& op, const InputArrays<O>& inputs, const std::string& message) {
  EXPECT_THAT([&] { run(reference(), op, inputs); }, testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
}

}  // namespace verglas::test
