// Calls by op name, for bindings to frameworks, which know their tensors only at the time of a call.
#pragma once

#include <list>
#include <mutex>
#include <unordered_map>

#include "verglas/graph.h"

namespace verglas {

struct NamedOption {
  std::string_view name;
  OptionValue value;
};

/// All that decides a call's plan. The tensors' addresses count only for their alignment.
struct OpCall {
  /// The name of a built-in op.
  std::string_view op;
  /// Those that are left out have their defaults.
  std::span<const NamedOption> options{};
  /// Those that are present.
  std::span<const Binding> inputs{};
  /// The outputs that have memory already. The others get the layout that the op gives them.
  std::span<const Binding> outputs{};
  /// As in `PlanOptions`.
  std::string_view engine{};
  /// The threads of a CPU plan, or 0 for OpenMP's default.
  int threads = 0;
};

/// The plans of the most recent kinds of call. Any number of threads may share it.
class PlanCache {
 public:
  using NamedValues = std::vector<std::pair<std::string, Value>>;
  /// Adds ops that read a call's inputs to a graph, and returns its outputs.
  using Build = std::function<NamedValues(Graph&, const NamedValues& inputs)>;

  explicit PlanCache(size_t capacity = 4096) : capacity_(capacity) {}

  /// The plan's ports are the call's inputs, then the call's outputs, then the op's other outputs. With `build` the
  /// plan is that graph's, and `call.op` is any name that stands for `build` alone.
  Plan plan(const OpCall& call, const Build& build = {});
  /// The same, for a caller that keeps the plan itself.
  static Plan plan_anew(const OpCall& call, const Build& build = {});

 private:
  using Entries = std::list<std::pair<std::string, Plan>>;

  std::optional<Plan> find(std::string_view key);
  void insert(std::string key, const Plan& plan);

  size_t capacity_;
  std::mutex mutex_;
  /// The most recently used first.
  Entries entries_;
  std::unordered_map<std::string_view, Entries::iterator> by_key_;
};

}  // namespace verglas
