// One block of a hybrid model as one graph, on the best device present: hybrid_block [tokens]
//
//   h = x + delta_layer(rms_norm(x))
//   y = rms_norm(h + moe(rms_norm(h)))      the last norm is the next block's first
#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>

#include "memory.h"

namespace {

using namespace verglas;

constexpr int64_t kHidden = 1024, kHeads = 16, kHeadSize = 128, kExperts = 16, kTopK = 4, kIntermediate = 512;
// `reference` is slow, and the block is causal, so it checks the first tokens.
constexpr int64_t kCheckedTokens = 96;

Plan make_plan(int64_t tokens, Device device, const std::string& engine) {
  Graph graph;
  const auto input = [&](std::string_view name, const Dims& shape, DType dtype = DType::bfloat16) {
    return graph.input(name, TensorSpec::contiguous(dtype, shape, device));
  };
  const int64_t values = kHeads * kHeadSize;
  const Value x = input("x", {tokens, kHidden});
  const Value mixed = graph.add(DeltaLayer{.k_heads = kHeads, .key_size = kHeadSize},
                                {.x = graph.add(RmsNorm{}, x),
                                 .in_proj = input("in_proj", {4 * values + 2 * kHeads, kHidden}),
                                 .conv_weight = input("conv_weight", {3 * values, 4}),
                                 .A_log = input("A_log", {kHeads}),
                                 .dt_bias = input("dt_bias", {kHeads}),
                                 .norm_weight = input("norm_weight", {kHeadSize}),
                                 .out_proj = input("out_proj", {kHidden, values})});
  const auto middle = graph.add(RmsNorm{}, {.x = mixed, .residual = x});
  const Value experts = graph.add(Moe{}, {.x = middle.y,
                                          .topk_indices = input("topk_indices", {tokens, kTopK}, DType::int32),
                                          .topk_weights = input("topk_weights", {tokens, kTopK}),
                                          .gate_up = input("gate_up", {kExperts, 2 * kIntermediate, kHidden}),
                                          .down = input("down", {kExperts, kHidden, kIntermediate})});
  graph.output("y", graph.add(RmsNorm{}, {.x = experts, .residual = middle.sum}));
  return graph.plan({.engine = engine});
}

// A bfloat16 is the upper half of a float.
uint16_t to_bfloat16(float x) { return std::bit_cast<uint32_t>(x) >> 16; }
float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Seeded by the port's name, so that the first tokens are the same for any number of them.
Buffer random_contents(const Port& port) {
  std::minstd_rand engine(std::hash<std::string>{}(port.name));
  if (port.spec.dtype == DType::int32) {
    std::vector<int32_t> experts(port.spec.elements());
    std::ranges::generate(experts, [&] { return engine() % kExperts; });
    return {experts, port.spec.device};
  }
  const bool is_weight = port.name != "x" && port.spec.rank() > 1;
  const float bound = is_weight ? std::sqrt(3.0F / static_cast<float>(port.spec.shape[-1])) : 1;
  std::uniform_real_distribution<float> uniform(-bound, bound);
  std::vector<uint16_t> values(port.spec.elements());
  std::ranges::generate(values, [&] { return to_bfloat16(uniform(engine)); });
  return {values, port.spec.device};
}

struct Result {
  std::vector<uint16_t> y;
  double seconds;
};

Result run(const Plan& plan, int repeats) {
  std::vector<Buffer> buffers;
  std::vector<Binding> bindings;
  for (const Port& port : plan.ports()) {
    bindings.push_back({port.name, {buffers.emplace_back(random_contents(port)).data(), port.spec}});
  }
  const Buffer y = buffers.back(), workspace(plan.workspace_bytes(), plan.device());

  double best = INFINITY;
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    plan.run(bindings, {workspace.data(), plan.workspace_bytes()});
    y.wait();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return {y.read<uint16_t>(), best};
}

double relative_error(const std::vector<uint16_t>& actual, const std::vector<uint16_t>& expected) {
  double difference = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(from_bfloat16(actual[i]) - from_bfloat16(expected[i]), 2);
    size += std::pow(from_bfloat16(expected[i]), 2);
  }
  return std::sqrt(difference / size);
}

}  // namespace

int main(int argc, char** argv) try {
  const int64_t tokens = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 1024;
  require(tokens > 0, "the number of tokens must be a positive integer");
  const Plan plan = make_plan(tokens, best_device(), "");
  std::cout << "A Gated DeltaNet layer of " << kHeads << " heads and " << kTopK << " of " << kExperts
            << " experts: " << tokens << " tokens of " << kHidden << ", bfloat16\n"
            << plan.explain() << '\n';
  const Result result = run(plan, 5);
  const Plan exact = make_plan(std::min(tokens, kCheckedTokens), Device::cpu(), "reference");
  const double error = relative_error(result.y, run(exact, 1).y);
  std::cout << "error against reference: " << error << "\ntime: " << result.seconds * 1e3
            << " ms, the best of 5 runs\n";
  return error < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
