// The prefill of one Qwen3.5 linear-attention layer on the best device present: gdn_prefill [tokens]
#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>

#include "memory.h"

namespace {

using namespace verglas;

constexpr int64_t kKeyHeads = 16, kValueHeads = 32, kHeadSize = 128;

// A bfloat16 is the upper half of a float.
uint16_t to_bfloat16(float x) { return std::bit_cast<uint32_t>(x) >> 16; }
float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

struct Inputs {
  std::vector<uint16_t> q, k, v;
  std::vector<float> g, beta;
};

Inputs random_inputs(int64_t tokens) {
  std::mt19937 engine(0);
  std::normal_distribution<float> normal;
  const auto draw = [&](int64_t count, auto transform) {
    std::vector<decltype(transform(0.0F))> values(tokens * count);
    std::ranges::generate(values, [&] { return transform(normal(engine)); });
    return values;
  };
  return {.q = draw(kKeyHeads * kHeadSize, to_bfloat16),
          .k = draw(kKeyHeads * kHeadSize, to_bfloat16),
          .v = draw(kValueHeads * kHeadSize, to_bfloat16),
          .g = draw(kValueHeads, [](float x) { return -0.05F * std::log1p(std::exp(x)); }),
          .beta = draw(kValueHeads, [](float x) { return 1 / (1 + std::exp(-x)); })};
}

Plan make_plan(int64_t tokens, Device device, const std::string& engine) {
  Graph graph;
  const auto input = [&](std::string_view name, DType dtype, const Dims& shape) {
    return graph.input(name, TensorSpec::contiguous(dtype, shape, device));
  };
  const auto results = graph.add(DeltaRule{.use_qk_l2norm_in_kernel = true},
                                 {.q = input("q", DType::bfloat16, {1, tokens, kKeyHeads, kHeadSize}),
                                  .k = input("k", DType::bfloat16, {1, tokens, kKeyHeads, kHeadSize}),
                                  .v = input("v", DType::bfloat16, {1, tokens, kValueHeads, kHeadSize}),
                                  .g = input("g", DType::float32, {1, tokens, kValueHeads}),
                                  .beta = input("beta", DType::float32, {1, tokens, kValueHeads})});
  graph.output("o", results.o);
  return graph.plan({.engine = engine});
}

struct Result {
  std::vector<uint16_t> o;
  double seconds;
};

Result run(const Plan& plan, const Inputs& in, int repeats) {
  const Device device = plan.device();
  const Buffer o(std::ssize(in.v) * 2, device), workspace(plan.workspace_bytes(), device);
  // In the order of the plan's ports.
  const std::vector<Buffer> buffers{{in.q, device}, {in.k, device},    {in.v, device},
                                    {in.g, device}, {in.beta, device}, o};
  std::vector<Binding> bindings;
  for (const Port& port : plan.ports()) bindings.push_back({port.name, {buffers[bindings.size()].data(), port.spec}});

  double best = INFINITY;
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    plan.run(bindings, {workspace.data(), plan.workspace_bytes()});
    o.wait();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return {o.read<uint16_t>(), best};
}

double relative_error(const std::vector<uint16_t>& actual, const std::vector<uint16_t>& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    difference += std::pow(from_bfloat16(actual[i]) - from_bfloat16(expected[i]), 2);
    size += std::pow(from_bfloat16(expected[i]), 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace

int main(int argc, char** argv) try {
  const int64_t tokens = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 2048;
  require(tokens > 0, "the number of tokens must be a positive integer");
  // The first device that an engine serves: a GPU that is too old leaves the CPU.
  const std::vector<EngineStatus> engines = engine_status();
  const Device device =
      std::ranges::find_if(engines, [](const EngineStatus& x) { return x.reason.empty(); })->devices[0];

  const Plan plan = make_plan(tokens, device, "");
  std::cout << "Gated DeltaNet prefill: " << tokens << " tokens, " << kKeyHeads << " key and " << kValueHeads
            << " value heads of " << kHeadSize << ", bfloat16\n"
            << plan.explain() << '\n';
  const Inputs inputs = random_inputs(tokens);
  const Result result = run(plan, inputs, 10);
  const double error = relative_error(result.o, run(make_plan(tokens, Device::cpu(), "reference"), inputs, 1).o);
  std::cout << "error against reference: " << error << "\ntime: " << result.seconds * 1e3
            << " ms, the best of 10 runs\n";
  return error < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
