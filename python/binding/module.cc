// The extension module. It knows no op: each is reached by name through its declaration.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "convert.h"
#include "engines.h"
#include "fast_path.h"
#include "graph.h"
#include "runtime.h"
#include "verglas/builtin.h"
#include "xla.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

void run_arrays(const Plan& plan, const Arrays& tensors, nb::handle workspace, std::optional<uintptr_t> stream) {
  const BoundArrays bound(plan, tensors, workspace, stream);
  const nb::gil_scoped_release unlocked;
  plan.run(bound.bindings, bound.workspace, bound.stream);
}

void bind_errors(nb::module_& module) {
  nb::exception<NotSupported>(module, "NotSupported", PyExc_RuntimeError).attr("__doc__") =
      "The work is valid, but no engine can run it. The message has every engine's reason.";
  nb::exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError).attr("__doc__") =
      "The GPU driver or runtime reported a failure.";
  // InvalidArgument is a std::invalid_argument, which nanobind raises as ValueError.
  nb::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const InvalidDType& wrong) {
      PyErr_SetString(PyExc_TypeError, wrong.what());
    }
  });
}

void bind_tensor_spec(nb::module_& module) {
  const auto construct = [](TensorSpec* self, std::string_view dtype, const Sizes& shape,
                            const std::optional<Sizes>& strides, std::string_view device, int alignment) {
    TensorSpec spec =
        TensorSpec::contiguous(parse_dtype("a tensor", dtype), Dims(shape), parse_device("a tensor", device));
    if (strides) spec.strides = Dims(*strides);
    spec.alignment = alignment;
    new (self) TensorSpec(spec);
  };
  nb::class_<TensorSpec>(module, "TensorSpec",
                         "Everything about a tensor but its address. Strides are in elements, and alignment in bytes.")
      .def("__init__", construct, "dtype"_a, "shape"_a, "strides"_a = nb::none(), nb::kw_only(), "device"_a = "cpu",
           "alignment"_a = TensorSpec::kFullAlignment)
      .def_prop_ro("dtype", [](const TensorSpec& spec) { return name_of(spec.dtype); })
      .def_prop_ro("shape", [](const TensorSpec& spec) { return to_tuple(spec.shape); })
      .def_prop_ro("strides", [](const TensorSpec& spec) { return to_tuple(spec.strides); })
      .def_prop_ro("device", [](const TensorSpec& spec) { return concat(spec.device); })
      .def_ro("alignment", &TensorSpec::alignment)
      .def("__repr__", [](const TensorSpec& spec) { return concat("<TensorSpec ", spec, ">"); });
}

void bind_devices(nb::module_& module) {
  const auto construct = [](DeviceInfo* self, std::string_view device, const std::string& name, int capability,
                            int processors, int64_t shared_memory, int64_t l2_bytes) {
    new (self) DeviceInfo{parse_device("DeviceInfo", device), name, capability, processors, shared_memory, l2_bytes};
  };
  nb::class_<DeviceInfo>(module, "DeviceInfo", "All that planning knows of a device, which need not be present.")
      .def("__init__", construct, "device"_a, nb::kw_only(), "name"_a = "", "compute_capability"_a = 0,
           "processors"_a = 1, "shared_memory_per_block"_a = 0, "l2_bytes"_a = 0)
      .def_prop_ro("device", [](const DeviceInfo& info) { return concat(info.device); })
      .def_ro("name", &DeviceInfo::name)
      .def_ro("compute_capability", &DeviceInfo::compute_capability, "Such as 90 for an H100; 0 for a CPU.")
      .def_ro("processors", &DeviceInfo::processors, "Multiprocessors of a GPU, or threads of a CPU.")
      .def_ro("shared_memory_per_block", &DeviceInfo::shared_memory_per_block)
      .def_ro("l2_bytes", &DeviceInfo::l2_bytes)
      .def("__repr__",
           [](const DeviceInfo& info) { return concat("<DeviceInfo ", info.device, ": ", info.name, ">"); });

  const auto device_names = [](const EngineStatus& status) {
    std::vector<std::string> names;
    names.reserve(status.devices.size());
    for (const Device device : status.devices) names.push_back(concat(device));
    return names;
  };
  nb::class_<EngineStatus>(module, "EngineStatus", "What an engine can do on this machine.")
      .def_ro("name", &EngineStatus::name)
      .def_prop_ro("available", [](const EngineStatus& status) { return !status.devices.empty(); })
      .def_prop_ro("devices", device_names, "The devices that it serves.")
      .def_ro("reason", &EngineStatus::reason, "Why it is not available, or an empty string.")
      .def("__repr__", [](const EngineStatus& status) {
        return concat("<EngineStatus ", status.name, ": ", status.devices.empty() ? status.reason : "available", ">");
      });

  module.def("devices", &devices, "The GPUs that can be used, then the CPU.");
  module.def("engines", &engine_status, "Each engine, in order of preference, and why it is unavailable if it is.");
}

void bind_plan(nb::module_& module) {
  nb::class_<Port>(module, "Port", "A named input or output of a graph.")
      .def_ro("name", &Port::name)
      .def_ro("spec", &Port::spec)
      .def_ro("is_output", &Port::is_output)
      .def_ro("is_written", &Port::is_written, "True for outputs, and for inputs that are updated in place.");
  nb::class_<Step>(module, "Step", "One kernel of a plan.")
      .def_ro("engine", &Step::engine)
      .def_ro("kernel", &Step::kernel)
      .def_ro("detail", &Step::detail)
      .def_ro("ops", &Step::ops)
      .def_ro("declined", &Step::declined, "The kernels that would have been preferred, each with its reason.");
  nb::class_<Plan>(module, "Plan",
                   "The kernels that run a graph. It is immutable, and may run on many threads at once.")
      .def_prop_ro("device", [](const Plan& plan) { return concat(plan.device()); })
      .def_prop_ro("ports", [](const Plan& plan) { return std::vector(plan.ports().begin(), plan.ports().end()); })
      .def_prop_ro("steps", [](const Plan& plan) { return std::vector(plan.steps().begin(), plan.steps().end()); })
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def_prop_ro("choice", &Plan::choice, "Its kernels. Store this, and pass it to `Graph.plan` to get them again.")
      .def("explain", &Plan::explain, "Which kernel runs each op, and why the preferred ones do not.")
      .def(
          "run", &run_arrays, "tensors"_a, "workspace"_a = nb::none(), "stream"_a = nb::none(),
          "Run on DLPack arrays, one for each input and output by name. `workspace` is a contiguous array of at least\n"
          "`workspace_bytes`, and `stream` a CUDA stream's handle: by default the current stream of PyTorch or CuPy, "
          "if\n"
          "the arrays are theirs. The run waits for the arrays' producers. All checks come before the first write.");
}

}  // namespace
}  // namespace verglas::python

NB_MODULE(_core, module) {
  using namespace verglas::python;
  // PyTorch keeps its operators, and so our cached plans, until after the interpreter has gone.
  nb::set_leak_warnings(false);
  // This readies OpenMP for `fork`. A child may be the first to call us, after its parent has run PyTorch's threads.
  verglas::builtin_engines();
  module.def("version", &verglas::version);
  bind_errors(module);
  bind_tensor_spec(module);
  bind_devices(module);
  bind_plan(module);
  bind_engines(module);
  bind_graph(module);
  bind_runtime(module);
  bind_fast_path(module);
  bind_xla(module);
}
