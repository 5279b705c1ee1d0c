// An op and an engine of your own, in one graph with Verglas's: y = softcap(rms_norm(x)).
#include <cmath>
#include <iostream>

#include "verglas/verglas.h"

namespace {

using namespace verglas;

/// y = cap tanh(x / cap)
struct Softcap {
  static constexpr std::string_view kName = "softcap";
  double cap = 30;
  VERGLAS_FIELDS(cap)

  template <class T>
  struct Inputs {
    T x{};
    VERGLAS_FIELDS(x)
  };
  template <class T>
  struct Outputs {
    T y{};
    VERGLAS_FIELDS(y)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const {
    require(static_cast<bool>(in.x), "x is missing");
    require(cap > 0, "cap is ", cap, ", but it must be positive");
    return {TensorSpec::contiguous(in.x.dtype, in.x.shape, in.x.device)};
  }
};

Decision configure_softcap(const Problem& problem) {
  const Operand x = problem.inputs<Softcap>().x, y = problem.outputs<Softcap>().y;
  if (x.dtype != DType::float32) return refuse("it takes float32, and x is ", x.dtype);
  if (!x.is_contiguous() || !y.is_contiguous()) return refuse("it takes only contiguous tensors");
  const auto run = [cap = static_cast<float>(problem.op<Softcap>().cap), count = x.elements()](const Call& call) {
    const float* from = call.inputs<Softcap>().x.as<float>();
    auto* to = call.outputs<Softcap>().y.as<float>();
    for (int64_t i = 0; i < count; ++i) to[i] = cap * std::tanh(from[i] / cap);
  };
  return Launch{.run = run};
}

}  // namespace

int main() try {
  std::vector<Engine> engines{{.name = "mine", .kernels = {{"softcap", {Softcap::kName}, configure_softcap}}}};
  engines.insert(engines.end(), builtin_engines().begin(), builtin_engines().end());

  const TensorSpec spec = TensorSpec::contiguous(DType::float32, {4});
  Graph graph;
  graph.output("y", graph.add(Softcap{.cap = 0.5}, graph.add(RmsNorm{}, graph.input("x", spec))));
  const Plan plan = graph.plan({.engines = engines});

  std::vector<float> x{3, -3, 3, -3}, y(4);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run({{"x", {x.data(), spec}}, {"y", {y.data(), spec}}}, {workspace.data(), plan.workspace_bytes()});
  std::cout << plan.explain() << "\ny[0] = " << y[0] << '\n';
  return std::abs(y[0] - 0.5 * std::tanh(2.0)) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
