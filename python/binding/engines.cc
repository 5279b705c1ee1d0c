#include "engines.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "convert.h"
#include "verglas/builtin.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

// `Call` and `Launch` as Python sees them: with arrays, and with no reference into a plan.
struct ArrayCall {
  std::vector<Arrays> inputs, outputs;
  nb::object workspace;
  uintptr_t stream;
};

struct ArrayLaunch {
  std::function<nb::object(ArrayCall)> run;
  int64_t workspace_bytes;
  std::string detail;
};

using Configure = std::function<std::variant<ArrayLaunch, std::string>(std::vector<Node>, DeviceInfo)>;

Arrays arrays_of(const Call& call, const std::vector<Operand>& operands) {
  Arrays arrays;
  for (const Operand& operand : operands) {
    if (const TensorView view = call.view(operand)) arrays.emplace(operand.name, export_array(view));
  }
  return arrays;
}

Launch adapt(const ArrayLaunch& launch, const std::vector<Node>& nodes) {
  const auto run = [launch, nodes](const Call& call) {
    const nb::gil_scoped_acquire locked;
    const TensorSpec scratch = TensorSpec::contiguous(DType::uint8, {launch.workspace_bytes}, call.device());
    ArrayCall arrays{{}, {}, export_array({call.workspace(), scratch}), reinterpret_cast<uintptr_t>(call.stream())};
    for (const Node& node : nodes) {
      arrays.inputs.push_back(arrays_of(call, node.inputs));
      arrays.outputs.push_back(arrays_of(call, node.outputs));
    }
    launch.run(std::move(arrays));
  };
  return {.run = run, .workspace_bytes = launch.workspace_bytes, .detail = launch.detail};
}

void construct_kernel(Kernel* self, const std::string& name, const std::vector<std::string>& chain,
                      const Configure& configure, bool stores_intermediates) {
  Kernel kernel{.name = name, .chain = {}, .configure = {}, .stores_intermediates = stores_intermediates};
  for (const std::string& op : chain) kernel.chain.push_back(builtin_op(op).name());
  kernel.configure = [configure](const Problem& problem) -> Decision {
    const std::vector<Node> nodes(problem.nodes.begin(), problem.nodes.end());
    const auto decision = configure(nodes, problem.device);
    if (const auto* reason = std::get_if<std::string>(&decision)) return Refusal{*reason};
    return adapt(std::get<ArrayLaunch>(decision), nodes);
  };
  new (self) Kernel(std::move(kernel));
}

std::map<std::string_view, Operand> present(const std::vector<Operand>& operands) {
  std::map<std::string_view, Operand> named;
  for (const Operand& operand : operands) {
    if (operand) named.emplace(operand.name, operand);
  }
  return named;
}

void bind_nodes(nb::module_& module) {
  const auto options = [](const Op& op) {
    std::map<std::string_view, OptionValue> named;
    for (const OptionValue& value : op.option_values()) named.emplace(op.option_names()[named.size()], value);
    return named;
  };
  const auto option_types = [](const Op& op) {
    constexpr std::array<std::string_view, 5> kKinds{"boolean", "integer", "real", "dtype", "enumerator"};
    std::map<std::string_view, std::pair<std::string_view, bool>> named;
    for (const auto [kind, optional] : op.option_types())
      named.emplace(op.option_names()[named.size()], std::pair(kKinds.at(static_cast<size_t>(kind)), optional));
    return named;
  };
  const auto written_inputs = [](const Op& op) {
    std::vector<std::string_view> names;
    for (int i = 0; i < std::ssize(op.input_names()); ++i) {
      if (op.writes(i)) names.push_back(op.input_names()[i]);
    }
    return names;
  };
  const auto list = [](auto names) { return std::vector(names.begin(), names.end()); };
  nb::class_<Op>(module, "Op", "An op, with its options.")
      .def_prop_ro("name", &Op::name)
      .def_prop_ro("options", options)
      .def_prop_ro("option_types", option_types, "The kind of each option, and whether it may be None.")
      .def_prop_ro("written_inputs", written_inputs, "The inputs that the op updates in place.")
      .def_prop_ro("input_names", [list](const Op& op) { return list(op.input_names()); })
      .def_prop_ro("output_names", [list](const Op& op) { return list(op.output_names()); })
      .def("__repr__", [](const Op& op) { return concat("<Op ", op.name(), ">"); });
  module.def("ops", [list] { return list(builtin_ops()); }, "Every op, with default options.");

  nb::class_<Operand, TensorSpec>(module, "Operand", "An input or an output of a node.")
      .def_ro("stored", &Operand::stored, "False for a value that only the fused kernel uses. It gets no array.")
      .def("same_value", &same_value, "other"_a, "Whether both are the very same elements in the same arrangement.");
  nb::class_<Node>(module, "Node", "One use of an op, with the operands that are present.")
      .def_ro("op", &Node::op)
      .def_prop_ro("inputs", [](const Node& node) { return present(node.inputs); })
      .def_prop_ro("outputs", [](const Node& node) { return present(node.outputs); });
}

}  // namespace

void bind_engines(nb::module_& module) {
  bind_nodes(module);
  nb::class_<ArrayCall>(module, "Call", "One run of a kernel. Its DLPack arrays are valid only until the run returns.")
      .def_ro("inputs", &ArrayCall::inputs, "For each node, its arrays by name.")
      .def_ro("outputs", &ArrayCall::outputs, "For each node, its arrays by name.")
      .def_ro("workspace", &ArrayCall::workspace, "The bytes that the launch asked for.")
      .def_ro("stream", &ArrayCall::stream, "The handle of the CUDA stream to work on.");

  const auto construct_launch = [](ArrayLaunch* self, const decltype(ArrayLaunch::run)& run, int64_t workspace_bytes,
                                   const std::string& detail) {
    require(workspace_bytes >= 0, "workspace_bytes is ", workspace_bytes, ", but it must not be negative");
    new (self) ArrayLaunch{run, workspace_bytes, detail};
  };
  nb::class_<ArrayLaunch>(module, "Launch", "A kernel that is configured for one problem.")
      .def("__init__", construct_launch, "run"_a, nb::kw_only(), "workspace_bytes"_a = 0, "detail"_a = "");

  nb::class_<Kernel>(module, "Kernel",
                     "Serves a chain of ops. `configure(nodes, device)` returns a Launch, or its reason for declining.")
      .def("__init__", construct_kernel, "name"_a, "chain"_a, "configure"_a, nb::kw_only(),
           "stores_intermediates"_a = false);

  const auto construct_engine = [](Engine* self, const std::string& name, const std::vector<Kernel>& kernels,
                                   std::string_view device_type) {
    new (self) Engine{.name = name, .device_type = parse_device(name, device_type).type, .kernels = kernels};
  };
  nb::class_<Engine>(module, "Engine", "Kernels of your own, in order of preference, for `Graph.plan(engines=...)`.")
      .def("__init__", construct_engine, "name"_a, "kernels"_a, nb::kw_only(), "device_type"_a = "cpu")
      .def_ro("name", &Engine::name);
}

}  // namespace verglas::python
