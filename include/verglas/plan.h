// A plan remembers which kernel runs each part of a graph, and where the intermediate values live.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "verglas/engine.h"

namespace verglas {

/// The memory of one of a graph's named inputs or outputs.
struct Binding {
  std::string_view name;
  TensorView view;
};

/// Scratch memory on the plan's device, of any alignment and contents. Runs that overlap in time need one each.
struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

/// A named input or output of a graph.
struct Port {
  std::string name;
  TensorSpec spec;
  bool is_output = false;
  /// True for outputs, and for inputs that an op updates in place.
  bool is_written = false;
};

/// One kernel of a plan.
struct Step {
  std::string engine, kernel, detail;
  /// The labels of the ops it runs.
  std::vector<std::string> ops;
  /// The kernels that would have been preferred, each with its reason for declining.
  std::vector<std::string> declined;
};

namespace detail {
struct Program;
}

/// Immutable and cheap to copy. One plan may run on many threads at once.
class Plan {
 public:
  explicit Plan(std::shared_ptr<const detail::Program> program) : program_(std::move(program)) {}

  Device device() const;
  /// The graph's inputs and outputs, in the order they were named.
  std::span<const Port> ports() const;
  std::span<const Step> steps() const;
  int64_t workspace_bytes() const;
  /// Which kernel runs each op, and why the preferred ones do not.
  std::string explain() const;
  /// Its kernels, as in "hopper/a, cuda/b". Store this, and pass it as `PlanOptions::choice` to get them again.
  std::string choice() const;

  /// Runs on the CPU, or enqueues on `stream`. Every port needs a binding that matches its spec. All checks come
  /// before the first write. A GPU run never allocates or synchronises, so it can be captured in a CUDA graph.
  void run(std::span<const Binding> bindings, Workspace workspace = {}, Stream stream = nullptr) const;
  void run(std::initializer_list<Binding> bindings, Workspace workspace = {}, Stream stream = nullptr) const {
    run(std::span(bindings.begin(), bindings.size()), workspace, stream);
  }

 private:
  std::shared_ptr<const detail::Program> program_;
};

}  // namespace verglas
