// The ops that serve, described alike, so that one test takes them all.
#pragma once

#include "support/run.h"

namespace verglas::test {

/// One kind of state of an op, and the names of its operands.
struct StateKind {
  std::string pool, initial, final, drafts;
  /// Of one state.
  Dims shape;
  DType dtype;
  bool is_convolution = false;
};

struct Model {
  std::string name;
  Op op;
  std::string result;
  Arrays parameters, by_token;
  std::vector<StateKind> states;
  int64_t tokens;

  /// The op's results on the parameters and `inputs`.
  std::unique_ptr<Execution> execute(const Target& target, Arrays inputs) const;
  /// What `reference` gives in float32 for some of the tokens, as one sequence without a pool. `initial` has a state of
  /// each kind.
  Arrays alone(const std::vector<int64_t>& path, const std::vector<Array>& initial) const;
};

constexpr int64_t kConvWidth = 4;

/// Between them they reach every kernel that serves, and every dtype of a pool.
std::vector<Model> serving_models(int64_t tokens);

}  // namespace verglas::test
