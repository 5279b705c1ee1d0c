// Gated DeltaNet on the CPU. With beta = 1 each token writes its value under its key, and q = k reads it back.
#include <cmath>
#include <iostream>
#include <vector>

#include "verglas/verglas.h"

int main() try {
  using namespace verglas;
  constexpr int64_t kTokens = 100, kHeads = 2, kSize = 64;
  const TensorSpec rows = TensorSpec::contiguous(DType::float32, {1, kTokens, kHeads, kSize});
  const TensorSpec gates = TensorSpec::contiguous(DType::float32, {1, kTokens, kHeads});

  // Describe the work, and plan it once.
  Graph graph;
  const Value key = graph.input("k", rows);
  const auto results =
      graph.add(DeltaRule{.scale = 1, .use_qk_l2norm_in_kernel = true}, {.q = key,
                                                                         .k = key,
                                                                         .v = graph.input("v", rows),
                                                                         .g = graph.input("g", gates),
                                                                         .beta = graph.input("beta", gates)});
  graph.output("o", results.o);
  const Plan plan = graph.plan();
  std::cout << plan.explain() << '\n';

  // Run it as often as you like, on memory that you own.
  std::vector<float> k(rows.elements()), v(k.size()), o(k.size());
  std::vector<float> g(gates.elements(), -0.1F), beta(gates.elements(), 1);
  for (size_t i = 0; i < k.size(); ++i) k[i] = std::sin(i * i), v[i] = std::cos(i);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run({{"k", {k.data(), rows}},
            {"v", {v.data(), rows}},
            {"g", {g.data(), gates}},
            {"beta", {beta.data(), gates}},
            {"o", {o.data(), rows}}},
           {workspace.data(), plan.workspace_bytes()});

  std::cout << "the last value is " << v.back() << ", and the last output " << o.back() << '\n';
  return std::abs(o.back() - v.back()) < 1e-4 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
