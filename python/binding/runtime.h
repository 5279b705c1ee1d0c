// Runs ops by name on a framework's tensors, with outputs and workspace from that framework.
#pragma once

#include <nanobind/nanobind.h>

#include <map>

#include "verglas/plan_cache.h"

namespace verglas::python {

using Tensors = std::vector<nanobind::object>;

/// The framework's types and functions. Its tensors have the attributes of PyTorch's.
struct Framework {
  /// Those whose calls need not be shown to the framework. The first is the base of all tensors.
  std::vector<nanobind::type_object> tensor_types;
  nanobind::type_object dtype_type;
  /// `placement(dtype, device)` turns two names into the keywords of `empty` and `empty_strided`, and the dtype as
  /// which their result is then viewed, or None.
  nanobind::object placement, empty, empty_strided;
  nanobind::object current_stream, threads, mark_written, to_dlpack;
};

bool requires_gradient(nanobind::handle tensor);
/// Whether the tensor's values are the negatives of those in its memory.
bool is_negated(nanobind::handle tensor);

/// A call of an op but for its tensors, so that it can be planned for others.
struct OpRequest {
  std::string op, engine;
  std::vector<std::pair<std::string, OptionValue>> options;
  int threads = 0;

  /// For inputs with the names of the earlier call's.
  Plan plan(std::span<const Binding> inputs) const;
};

class Runtime {
 public:
  explicit Runtime(Framework framework) : framework_(std::move(framework)) {}

  const Framework& framework() const { return framework_; }

  /// `arguments` holds the inputs, the options and `engine`, and `into` the outputs that have memory. `build` is None,
  /// or adds the ops to the graph. Returns the outputs by name.
  nanobind::dict call(std::string_view op, const nanobind::dict& arguments, const nanobind::dict& into,
                      nanobind::handle build);

  /// `tensors` and `bindings` are those of the plan's first ports. The others are allocated and appended.
  void run(const Plan& plan, Tensors& tensors, std::vector<Binding>& bindings);

  /// The number of times that `call` has looked for a plan.
  int64_t lookups() const { return lookups_; }

 private:
  struct Placement {
    nanobind::object keywords, viewed_as;
  };

  DType dtype_of(std::string_view name, nanobind::handle dtype);
  TensorView view_of(std::string_view name, nanobind::handle tensor);
  nanobind::object allocate(const TensorSpec& spec);

  Framework framework_;
  PlanCache plans_;
  int64_t lookups_ = 0;
  /// The framework's dtype objects live for ever.
  std::map<PyObject*, DType> dtypes_;
  std::map<std::tuple<DType, DeviceType, int>, Placement> placements_;
};

void bind_runtime(nanobind::module_& module);

}  // namespace verglas::python
