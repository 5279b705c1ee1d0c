#include "graph.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "convert.h"
#include "verglas/autotune.h"
#include "verglas/builtin.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

using EngineNames = std::variant<std::string, std::vector<std::string>>;
using EngineList = std::vector<std::variant<std::string, Engine>>;

TensorSpec spec_of(std::string_view name, nb::handle like) {
  return nb::isinstance<TensorSpec>(like) ? nb::cast<TensorSpec>(like) : import_array(name, like, false).view;
}

std::map<std::string_view, Value> add_node(Graph& graph, std::string_view name, const nb::kwargs& arguments) {
  Op op = builtin_op(name);
  const std::span<const std::string_view> names = op.input_names();
  std::vector<Value> inputs(names.size());
  for (const auto [key, object] : arguments) {
    const auto argument = nb::cast<std::string_view>(key);
    if (const auto input = std::ranges::find(names, argument); input != names.end()) {
      require(object.is_none() || nb::isinstance<Value>(object), op.label(), ": ", argument, " has type ",
              nb::inst_name(object).c_str(), ", but it must be a Value of the graph");
      if (!object.is_none()) inputs[input - names.begin()] = nb::cast<Value>(object);
    } else {
      require(!nb::isinstance<Value>(object), op.label(), ": there is no input ", argument);
      op.set_option(argument, parse_option(argument, object));
    }
  }
  const std::vector<Value> outputs = graph.add(op, inputs);
  std::map<std::string_view, Value> results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) results[op.output_names()[i]] = outputs[i];
  }
  return results;
}

std::vector<Engine> resolve(const EngineList& list) {
  const std::span<const Engine> builtin = builtin_engines();
  std::vector<Engine> engines;
  for (const auto& entry : list) {
    const auto* name = std::get_if<std::string>(&entry);
    const auto found = name != nullptr ? std::ranges::find(builtin, *name, &Engine::name) : builtin.end();
    if (name != nullptr) require(found != builtin.end(), "engines has \"", *name, "\", which is not a built-in engine");
    engines.push_back(name != nullptr ? *found : std::get<Engine>(entry));
    engines.back().automatic = true;
  }
  return engines;
}

std::string joined(const EngineNames& names) {
  if (const auto* name = std::get_if<std::string>(&names)) return *name;
  std::string text;
  for (const std::string& name : std::get<1>(names)) text += (text.empty() ? "" : ", ") + name;
  require(!text.empty(), "engine is an empty list, but it must name at least one engine");
  return text;
}

// Defines `function(graph, options, arguments...)`, with the fields of `PlanOptions` as its last keywords.
template <class Result, class... Arguments, class... Annotations>
void define_planning(nb::class_<Graph>& graphs, const char* name,
                     Result (*function)(const Graph&, const PlanOptions&, Arguments...), const char* doc,
                     const Annotations&... arguments) {
  const auto call = [function](const Graph& graph, Arguments... own, const std::optional<EngineNames>& engine,
                               const std::optional<EngineList>& list, const std::optional<DeviceInfo>& device,
                               std::optional<int64_t> ceiling, const std::optional<std::string>& choice) {
    const std::vector<Engine> engines = resolve(list.value_or(EngineList{}));
    return function(graph,
                    {.engine = engine ? joined(*engine) : "",
                     .engines = list ? std::span<const Engine>(engines) : builtin_engines(),
                     .device = device,
                     .max_workspace_bytes = ceiling,
                     .choice = choice.value_or("")},
                    own...);
  };
  graphs.def(name, call, arguments..., nb::kw_only(), "engine"_a = nb::none(), "engines"_a = nb::none(),
             "device"_a = nb::none(), "max_workspace_bytes"_a = nb::none(), "choice"_a = nb::none(), doc);
}

Plan plan_of(const Graph& graph, const PlanOptions& options) { return graph.plan(options); }

std::vector<Plan> candidates_of(const Graph& graph, const PlanOptions& options, int limit) {
  return graph.candidates(options, limit);
}

std::string why_unsupported(const Graph& graph, const PlanOptions& options) { return graph.why_unsupported(options); }

std::vector<Timing> time_candidates(const Graph& graph, const PlanOptions& options, const Arrays& tensors,
                                    nb::handle workspace, std::optional<uintptr_t> stream) {
  const BoundArrays bound(graph.plan(options), tensors, workspace, stream);
  const nb::gil_scoped_release unlocked;
  return autotune(graph, bound.bindings, bound.workspace, bound.stream, options);
}

}  // namespace

void bind_graph(nb::module_& module) {
  const nb::class_<Value> value(module, "Value", "A tensor in a graph.");
  nb::class_<Graph> graphs(module, "Graph", "A graph of ops, run in the order they were added.");
  graphs.def(nb::init<>())
      .def(
          "input",
          [](Graph& graph, std::string_view name, nb::handle like) { return graph.input(name, spec_of(name, like)); },
          "name"_a, "like"_a, "A tensor that the caller binds under `name`, laid out as a TensorSpec or an array is.")
      .def("add", &add_node, "op"_a, "arguments"_a,
           nb::sig("def add(self, op: str, /, **arguments: object) -> dict[str, Value]"),
           "Append an op, given its inputs and options by name. Returns the outputs that it has, by name.")
      .def(
          "view",
          [](Graph& graph, Value base, const Sizes& shape, const Sizes& strides, int64_t offset) {
            return graph.view(base, Dims(shape), Dims(strides), offset);
          },
          "base"_a, "shape"_a, "strides"_a, "offset"_a = 0, "Other elements of `base`, with no copy.")
      .def(
          "concatenate",
          [](Graph& graph, const std::vector<Value>& parts, int axis) { return graph.concatenate(parts, axis); },
          "parts"_a, "axis"_a, "Join results with no copy: their ops write straight into their parts.")
      .def(
          "output",
          [](Graph& graph, std::string_view name, Value result, nb::handle like) {
            graph.output(name, result, like.is_none() ? graph.spec(result) : spec_of(name, like));
          },
          "name"_a, "value"_a, "like"_a = nb::none(),
          "Have a result written to the array bound under `name`: dense, or laid out as `like` is.")
      .def("spec", &Graph::spec, "value"_a);

  nb::class_<Timing>(module, "Timing", "A plan, and the median time of one run.")
      .def_ro("plan", &Timing::plan)
      .def_ro("microseconds", &Timing::microseconds);
  define_planning(graphs, "plan", plan_of,
                  "The preferred plan. Raises NotSupported, with every engine's reason, if there is none.\n\n"
                  "Args:\n"
                  "    engine: use the engine of this name alone, or those of a list of names, in its order.\n"
                  "    engines: choose among these, in order: names of built-in engines, and Engines of your own.\n"
                  "    device: plan for this device instead of asking the one that holds the tensors.\n"
                  "    max_workspace_bytes: leave out the plans that need more.\n"
                  "    choice: use the kernels that an earlier plan's `choice` names.");
  define_planning(graphs, "candidates", candidates_of, "Up to `limit` plans, the preferred one first.", "limit"_a = 32);
  define_planning(graphs, "why_unsupported", why_unsupported,
                  "What `plan` would raise as NotSupported, or an empty string if it would succeed.");
  define_planning(
      graphs, "autotune", time_candidates,
      "Time each candidate that fits the workspace, and return them fastest first. The arguments are those\n"
      "of `Plan.run`. Outputs are overwritten, and inputs are left as they were.",
      "tensors"_a, "workspace"_a = nb::none(), "stream"_a = nb::none());
}

}  // namespace verglas::python
