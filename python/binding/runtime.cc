#include "runtime.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "convert.h"
#include "recording.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

void* as_pointer(nb::handle integer) { return pointer(nb::cast<uintptr_t>(integer)); }

void* address_of(nb::handle tensor) {
  static const nb::handle data_ptr = interned("data_ptr");
  return as_pointer(tensor.attr(data_ptr)());
}

Dims dims_of(std::string_view name, const nb::object& sizes) {
  const auto tuple = nb::borrow<nb::tuple>(sizes);
  require(tuple.size() <= Dims::kMaxRank, name, " has ", tuple.size(), " axes, but the limit is ", Dims::kMaxRank);
  Dims dims;
  for (const nb::handle size : tuple) dims.push_back(nb::cast<int64_t>(size));
  return dims;
}

Device device_of(std::string_view name, nb::handle tensor) {
  static const nb::handle is_cuda = interned("is_cuda"), is_cpu = interned("is_cpu"), index = interned("get_device");
  if (nb::cast<bool>(tensor.attr(is_cuda))) return Device::cuda(nb::cast<int>(tensor.attr(index)()));
  if (nb::cast<bool>(tensor.attr(is_cpu))) return Device::cpu();
  return parse_device(name, nb::str(tensor.attr("device")).c_str());
}

// First touching new host memory, 4 KB at a time, takes longer than a convolution does. The system may ignore this.
void ask_for_huge_pages(void* address, int64_t bytes) {
  constexpr uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage, end = (start + bytes) / kPage * kPage;
  if (begin < end) madvise(pointer(begin), end - begin, MADV_HUGEPAGE);
}

PlanCache::NamedValues build_in_python(nb::handle build, Graph& graph, const PlanCache::NamedValues& inputs) {
  nb::dict values;
  for (const auto& [name, value] : inputs) values[name.c_str()] = value;
  PlanCache::NamedValues results;
  const auto outputs = nb::cast<nb::dict>(build(nb::cast(graph, nb::rv_policy::reference), values));
  for (const auto [name, value] : outputs) results.emplace_back(nb::cast<std::string>(name), nb::cast<Value>(value));
  return results;
}

// Whether the tensor's memory holds its values. That of a meta, batched, sparse or lazily negated tensor does not.
bool has_plain_memory(nb::handle tensor) {
  try {
    return address_of(tensor) != nullptr && !is_negated(tensor);
  } catch (const nb::python_error&) {
    return false;
  }
}

std::optional<nb::list> inspect(const Runtime& runtime, const nb::dict& arguments, const nb::dict& types,
                                bool tracks_gradients) {
  nb::list differentiated;
  for (const auto [name, value] : arguments) {
    PyObject* allowed = PyDict_GetItem(types.ptr(), name.ptr());
    if (allowed == nullptr || PySet_Contains(allowed, value.type().ptr()) != 1) return {};
    if (PyList_CheckExact(value.ptr()) && nb::len(value) > 0) return {};
    if (!has_type_among(value, runtime.framework().tensor_types)) continue;
    if (!has_plain_memory(value)) return {};
    if (tracks_gradients && requires_gradient(value)) differentiated.append(name);
  }
  return differentiated;
}

nb::object link(const Runtime& /*runtime*/, const nb::object& function, const nb::object& node,
                const nb::object& operands) {
  if (Recording* recording = Recording::current()) recording->note_link({function, node, operands});
  return function(node, *operands);
}

}  // namespace

bool requires_gradient(nb::handle tensor) {
  static const nb::handle requires_grad = interned("requires_grad");
  return nb::cast<bool>(tensor.attr(requires_grad));
}

bool is_negated(nb::handle tensor) {
  static const nb::handle is_neg = interned("is_neg");
  return nb::cast<bool>(tensor.attr(is_neg)());
}

DType Runtime::dtype_of(std::string_view name, nb::handle dtype) {
  if (const auto known = dtypes_.find(dtype.ptr()); known != dtypes_.end()) return known->second;
  const std::string qualified = nb::str(dtype).c_str();
  const DType parsed = parse_dtype(name, std::string_view(qualified).substr(qualified.rfind('.') + 1));
  return dtypes_[dtype.ptr()] = parsed;
}

TensorView Runtime::view_of(std::string_view name, nb::handle tensor) {
  static const nb::handle dtype = interned("dtype"), shape = interned("shape"), stride = interned("stride");
  const TensorSpec spec{.dtype = dtype_of(name, tensor.attr(dtype)),
                        .shape = dims_of(name, tensor.attr(shape)),
                        .strides = dims_of(name, tensor.attr(stride)()),
                        .device = device_of(name, tensor)};
  return {address_of(tensor), spec};
}

nb::object Runtime::allocate(const TensorSpec& spec) {
  const std::tuple key(spec.dtype, spec.device.type, spec.device.index);
  auto known = placements_.find(key);
  if (known == placements_.end()) {
    const nb::object made = framework_.placement(name_of(spec.dtype), concat(spec.device));
    known = placements_.emplace(key, Placement{made[0], made[1]}).first;
  }
  const auto& [keywords, viewed_as] = known->second;
  // PyTorch parses `empty(*shape)` fastest.
  const bool is_dense = spec.rank() > 0 && spec.strides == TensorSpec::contiguous(spec.dtype, spec.shape).strides;
  const nb::object tensor =
      is_dense
          ? call_with(framework_.empty, to_tuple(spec.shape), keywords)
          : call_with(framework_.empty_strided, nb::make_tuple(to_tuple(spec.shape), to_tuple(spec.strides)), keywords);
  return viewed_as.is_none() ? tensor : tensor.attr("view")(viewed_as);
}

void Runtime::run(const Plan& plan, Tensors& tensors, std::vector<Binding>& bindings) {
  const std::span<const Port> ports = plan.ports();
  const size_t given = tensors.size();
  const Device device = plan.device();
  for (const Port& port : ports.subspan(given)) {
    bindings.push_back({port.name, {address_of(tensors.emplace_back(allocate(port.spec))), port.spec}});
  }
  const int64_t bytes = plan.workspace_bytes();
  const nb::object scratch = bytes > 0 ? allocate(TensorSpec::contiguous(DType::uint8, {bytes}, device)) : nb::object();
  const Workspace workspace{bytes > 0 ? address_of(scratch) : nullptr, bytes};
  const bool is_cpu = device.type == DeviceType::cpu;
  if (is_cpu) {
    for (const auto& [name, x] : std::span(bindings).subspan(given))
      ask_for_huge_pages(x.data, x.elements() * size_of(x.dtype));
    ask_for_huge_pages(workspace.data, bytes);
  }
  const Stream stream = is_cpu ? nullptr : as_pointer(framework_.current_stream(device.index));
  {
    const nb::gil_scoped_release unlocked;
    plan.run(bindings, workspace, stream);
  }
  nb::list written;
  for (size_t i = 0; i < given; ++i) {
    if (ports[i].is_written) written.append(tensors[i]);
  }
  if (!written.empty()) framework_.mark_written(written);
}

Plan OpRequest::plan(std::span<const Binding> inputs) const {
  std::vector<NamedOption> named;
  named.reserve(options.size());
  for (const auto& [name, value] : options) named.push_back({name, value});
  return PlanCache::plan_anew({.op = op, .options = named, .inputs = inputs, .engine = engine, .threads = threads});
}

nb::dict Runtime::call(std::string_view op, const nb::dict& arguments, const nb::dict& into, nb::handle build) {
  Tensors tensors;
  std::vector<Binding> bindings;
  std::vector<NamedOption> options;
  tensors.reserve(32);
  bindings.reserve(32);
  options.reserve(16);
  const auto bind = [&](std::string_view name, nb::handle tensor) {
    bindings.push_back({name, view_of(name, tensor)});
    tensors.push_back(nb::borrow(tensor));
  };
  auto* const tensor_type = reinterpret_cast<PyTypeObject*>(framework_.tensor_types.front().ptr());
  std::string_view engine;
  for (const auto [key, value] : arguments) {
    if (value.is_none()) continue;
    const auto name = nb::cast<std::string_view>(key);
    if (name == "engine") {
      engine = nb::cast<std::string_view>(value);
    } else if (PyObject_TypeCheck(value.ptr(), tensor_type) != 0) {
      bind(name, value);
    } else if (value.type().is(framework_.dtype_type)) {
      options.push_back({name, std::string(name_of(dtype_of(name, value)))});
    } else {
      options.push_back({name, parse_option(name, value)});
    }
  }
  const size_t inputs = bindings.size();
  for (const auto [key, value] : into) bind(nb::cast<std::string_view>(key), value);

  const bool is_cpu = inputs > 0 && bindings[0].view.device.type == DeviceType::cpu;
  ++lookups_;
  const size_t given = bindings.size();
  const int threads = is_cpu ? nb::cast<int>(framework_.threads()) : 0;
  const Plan plan = plans_.plan({.op = op,
                                 .options = options,
                                 .inputs = std::span(bindings).first(inputs),
                                 .outputs = std::span(bindings).subspan(inputs),
                                 .engine = engine,
                                 .threads = threads},
                                build.is_none() ? PlanCache::Build() : std::bind_front(build_in_python, build));
  run(plan, tensors, bindings);
  if (Recording* recording = Recording::current()) {
    std::optional<OpRequest> request;
    if (build.is_none() && given == inputs) {
      request = {.op = std::string(op), .engine = std::string(engine), .options = {}, .threads = threads};
      for (NamedOption& option : options) request->options.emplace_back(option.name, std::move(option.value));
    }
    recording->note_run(plan, std::move(request), tensors, given);
  }
  nb::dict outputs;
  for (size_t i = inputs; i < tensors.size(); ++i) outputs[plan.ports()[i].name.c_str()] = tensors[i];
  return outputs;
}

void bind_runtime(nb::module_& module) {
  using Object = nb::object;
  const auto construct = [](Runtime* self, std::vector<nb::type_object> tensor_types, nb::type_object dtype_type,
                            Object placement, Object empty, Object empty_strided, Object current_stream, Object threads,
                            Object mark_written, Object to_dlpack) {
    new (self) Runtime({std::move(tensor_types), std::move(dtype_type), std::move(placement), std::move(empty),
                        std::move(empty_strided), std::move(current_stream), std::move(threads),
                        std::move(mark_written), std::move(to_dlpack)});
  };
  nb::class_<Runtime>(module, "_Runtime", "Runs ops by name on a framework's tensors, with cached plans.")
      .def("__init__", construct, nb::kw_only(), "tensor_types"_a, "dtype_type"_a, "placement"_a, "empty"_a,
           "empty_strided"_a, "current_stream"_a.none(), "threads"_a, "mark_written"_a, "to_dlpack"_a)
      .def("call", &Runtime::call, "op"_a, "arguments"_a, "into"_a, "build"_a.none(),
           nb::sig("def call(self, op: str, arguments: object, into: object, build: object) -> dict[str, typing.Any]"),
           "Run an op, or the graph that `build` makes, and return its outputs. Arguments that are None are left out.")
      .def(
          "inspect", &inspect,
          nb::sig("def inspect(self, arguments: object, types: object, tracks_gradients: bool, /) -> list[str] | None"),
          "The names of the arguments that need a gradient. None if an argument's type is not in the set that `types`\n"
          "has for it, or if it is a list with items or a tensor without plain memory.")
      .def("link", &link, nb::sig("def link(self, function: object, node: object, operands: object, /) -> typing.Any"),
           "`function(node, *operands)`, which gives the last run's outputs a derivative. A fast path repeats it.")
      .def_prop_ro("lookups", &Runtime::lookups, "How often `call` has looked for a plan.");
}

}  // namespace verglas::python
