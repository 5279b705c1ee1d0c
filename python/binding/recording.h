// Watches which plans a Python function runs on which tensors, so that a like call can do without the function.
#pragma once

#include "runtime.h"

namespace verglas::python {

/// `function(node, *operands)` makes a run's outputs the results of one node of the framework's autograd.
struct Link {
  nanobind::object function, node;
  /// Tensors, None, and tuples of these.
  nanobind::object operands;
};

/// How to repeat a call. Its tensors are numbered: its arguments first, then those that its runs allocate.
struct CachedCall {
  struct Run {
    /// Absent for a graph that Python builds, or one that writes given outputs.
    std::optional<OpRequest> request;
    /// The tensors of the ports that are given, and those that nothing needs after this run.
    std::vector<size_t> sources{}, released{};
  };
  /// All that does not depend on the tensors' layouts.
  struct Wiring {
    std::vector<Run> runs;
    /// For a call that needs gradients. Here and in `result`, numbers stand for tensors.
    std::optional<Link> link;
    nanobind::object result;
  };

  std::shared_ptr<const Wiring> wiring;
  /// One for each run.
  std::vector<Plan> plans;

  /// Takes the arguments' tensors, so that it can free each after its last use.
  nanobind::object repeat(Runtime& runtime, Tensors tensors, std::vector<void*> addresses) const;
  /// The same call, planned for arguments with these layouts, whose dtypes and devices are not read. Null if it cannot
  /// be, or would have other outputs.
  std::shared_ptr<const CachedCall> planned_for(std::vector<TensorView> views) const;
};

/// Collects this thread's runs while it lives. It keeps no tensor alive.
class Recording {
 public:
  explicit Recording(const Tensors& arguments);
  Recording(const Recording&) = delete;
  ~Recording();

  /// This thread's, or null.
  static Recording* current();

  /// `tensors` are those of the plan's ports. The first `given` were not allocated by the run.
  void note_run(const Plan& plan, std::optional<OpRequest> request, const Tensors& tensors, size_t given);
  void note_link(const Link& link);
  /// Null unless the call ran up to `most_runs` plans, on all its own tensors and no others, and `result` has nothing
  /// but those and the plans' outputs.
  std::shared_ptr<const CachedCall> finish(nanobind::handle result, size_t most_runs);

 private:
  struct Known {
    nanobind::handle tensor;
    /// A weak reference. Once the tensor is freed, another may take its address.
    nanobind::object alive;
    /// The last run that has it as a port, or -1.
    int last_run = -1;
    bool is_returned = false;
  };

  size_t number_of(nanobind::handle tensor);
  nanobind::object numbered(nanobind::handle tree);

  std::vector<Known> known_;
  size_t arguments_;
  CachedCall::Wiring call_;
  std::vector<Plan> plans_;
  bool is_repeatable_ = true;
};

}  // namespace verglas::python
