// Ops and engines of the tests' own, which use each feature of the core. All tensors are float32 vectors.
#pragma once

#include <gmock/gmock.h>

#include "support/run.h"

namespace verglas::test {

/// y = factor x + bias
struct Scale {
  static constexpr std::string_view kName = "scale";
  double factor = 1;
  VERGLAS_FIELDS(factor)

  template <class T>
  struct Inputs {
    T x{}, bias{};
    VERGLAS_FIELDS(x, bias)
  };
  template <class T>
  struct Outputs {
    T y{};
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const {
    require(factor != 0, "factor is 0");
    return {TensorSpec::contiguous(in.x.dtype, in.x.shape, in.x.device)};
  }
};

/// total += x, and a copy of the sum if it is asked for.
struct Accumulate {
  static constexpr std::string_view kName = "accumulate", kInPlace = "total";
  bool copy = false;
  VERGLAS_FIELDS(copy)

  template <class T>
  struct Inputs {
    T x{}, total{};
    VERGLAS_FIELDS(x, total)
  };
  template <class T>
  struct Outputs {
    T sum{};
    VERGLAS_FIELDS(sum)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const {
    return {copy ? TensorSpec::contiguous(in.x.dtype, in.x.shape, in.x.device) : TensorSpec{}};
  }
};

inline Decision configure_scale(const Problem& problem) {
  const auto run = [factor = problem.op<Scale>().factor](const Call& call) {
    const auto [x, bias] = call.inputs<Scale>();
    const TensorView y = call.outputs<Scale>().y;
    for (int64_t i = 0; i < x.shape[0]; ++i) host::put(y, factor * host::at(x, i) + (bias ? host::at(bias, i) : 0), i);
  };
  return Launch{.run = run};
}

inline Decision configure_accumulate(const Problem& /*problem*/) {
  const auto run = [](const Call& call) {
    const auto [x, total] = call.inputs<Accumulate>();
    const TensorView sum = call.outputs<Accumulate>().sum;
    for (int64_t i = 0; i < x.shape[0]; ++i) {
      host::put(total, host::at(total, i) + host::at(x, i), i);
      if (sum) host::put(sum, host::at(total, i), i);
    }
  };
  return Launch{.run = run};
}

inline Decision configure_two_scales(const Problem& problem) {
  if (problem.inputs<Scale>(0).bias || problem.inputs<Scale>(1).bias) return refuse("it takes no bias");
  if (!same_value(problem.outputs<Scale>(0).y, problem.inputs<Scale>(1).x)) return refuse("it takes no view");
  const auto run = [factor = problem.op<Scale>(0).factor * problem.op<Scale>(1).factor](const Call& call) {
    EXPECT_FALSE(call.outputs<Scale>(0).y);
    const TensorView x = call.inputs<Scale>(0).x;
    for (int64_t i = 0; i < x.shape[0]; ++i) host::put(call.outputs<Scale>(1).y, factor * host::at(x, i), i);
  };
  return Launch{.run = run, .detail = "one pass"};
}

/// `fancy` runs only two scales at once, and `plain` each op alone.
inline const Target& toy() {
  static const Target target{
      .name = "toy",
      .engines = {{.name = "fancy", .kernels = {{"two_scales", {"scale", "scale"}, configure_two_scales}}},
                  {.name = "plain",
                   .kernels = {{"scale", {"scale"}, configure_scale},
                               {"accumulate", {"accumulate"}, configure_accumulate}}}},
      .device = Device::cpu(),
      .unavailable = ""};
  return target;
}

inline TensorSpec vector_spec(int64_t size = 3) { return TensorSpec::contiguous(DType::float32, {size}); }

template <class Error = InvalidArgument, class Action>
void expect_error(const Action& action, const std::string& part) {
  EXPECT_THAT(action, testing::ThrowsMessage<Error>(testing::HasSubstr(part)));
}

}  // namespace verglas::test
