// Runs graphs on a target with host arrays, and watches for writes that should not happen.
#pragma once

#include <map>

#include "support/array.h"
#include "support/fallback.h"

namespace verglas::test {

using Arrays = std::map<std::string, Array, std::less<>>;
using Values = std::map<std::string, Value, std::less<>>;

/// Adds ops that read the input values, and returns the outputs by name. Absent ones are dropped.
using Builder = std::function<Values(Graph&, Values& inputs)>;

/// A planned graph with its memory. Outputs and the workspace start as NaN.
class Execution {
 public:
  /// Absent inputs are left out. Outputs that are named in `into` are written there, with its strides.
  Execution(const Target& target, const Builder& build, const Arrays& inputs, const Arrays& into = {});
  ~Execution();

  const Plan& plan() const { return plan_; }
  const Arrays& outputs() const { return outputs_; }

  /// Runs on the arrays' present contents, and brings the results back; in-place inputs change too. Fails the test if
  /// any other byte of any array's storage changes, or any byte at all when the run throws.
  ///
  /// On a GPU the first call captures a CUDA graph and each call replays it, so a kernel that synchronises or
  /// allocates fails, and a second call after changing an input tests a replay. A bad index throws here
  /// too, as the next call on that GPU would, but after the results have come back.
  const Arrays& run();

 private:
  struct Gpu;
  void run_on_cpu() const;

  Arrays arrays_, outputs_;
  Plan plan_;
  Array workspace_;
  std::unique_ptr<Gpu> gpu_;
};

template <OpDeclaration O>
using InputArrays = typename O::template Inputs<Array>;
template <OpDeclaration O>
using OutputArrays = typename O::template Outputs<Array>;

/// An execution of one op. Its outputs have the op's names.
std::unique_ptr<Execution> execute(const Target& target, const Op& op, const std::vector<Array>& inputs,
                                   const std::vector<Array>& into);

template <OpDeclaration O>
std::unique_ptr<Execution> execute(const Target& target, const O& op, const InputArrays<O>& inputs,
                                   const OutputArrays<O>& into = {}) {
  return execute(target, Op(op), detail::list_fields<Array>(inputs), detail::list_fields<Array>(into));
}

template <OpDeclaration O>
OutputArrays<O> outputs_of(const Arrays& arrays) {
  return detail::make_fields<OutputArrays<O>>([&](int i) {
    const auto found = arrays.find(detail::schema_of<O>().outputs[i]);
    return found != arrays.end() ? found->second : Array{};
  });
}

/// Runs one op once.
template <OpDeclaration O>
OutputArrays<O> run(const Target& target, const O& op, const InputArrays<O>& inputs, const OutputArrays<O>& into = {}) {
  return outputs_of<O>(execute(target, op, inputs, into)->run());
}

/// The inputs in float32, so that `reference` does not round its results to 16 bits.
template <class Inputs>
Inputs widened(Inputs inputs) {
  const auto widen = [](Array& x) {
    if (x.dtype == DType::bfloat16 || x.dtype == DType::float16) x = x.to(DType::float32);
  };
  std::apply([&](auto&... x) { (widen(x), ...); }, inputs.fields());
  return inputs;
}

}  // namespace verglas::test
