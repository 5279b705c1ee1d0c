#include "fast_path.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <unordered_map>

#include "convert.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

using Tensors = std::vector<nb::object>;
using Addresses = std::vector<void*>;

void* as_pointer(nb::handle integer) { return pointer(nb::cast<uintptr_t>(integer)); }

void* address_of(nb::handle tensor) {
  static const nb::handle name = PyUnicode_InternFromString("data_ptr");
  return as_pointer(tensor.attr(name)());
}

// First touching new host memory, 4 KB at a time, takes longer than a convolution does. The system may ignore this.
void ask_for_huge_pages(void* address, int64_t bytes) {
  constexpr uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const uintptr_t begin = (start + kPage - 1) / kPage * kPage, end = (start + bytes) / kPage * kPage;
  if (begin < end) madvise(pointer(begin), end - begin, MADV_HUGEPAGE);
}

// A plan whose first ports are given, and whose other ports and workspace are allocated for each run.
struct Runner {
  Plan plan;
  std::vector<nb::object> allocate;
  std::optional<nb::object> allocate_workspace, current_stream;
  nb::object mark_written;

  // `tensors[sources[i]]` is at `addresses[sources[i]]` and matches port i. Appends the new tensors.
  void run(Tensors& tensors, const Addresses& addresses, std::span<const size_t> sources) const {
    const std::span<const Port> ports = plan.ports();
    std::vector<Binding> bindings;
    bindings.reserve(ports.size());
    const auto bind = [&](void* address) {
      const Port& port = ports[bindings.size()];
      bindings.push_back({port.name, {address, port.spec}});
    };
    nb::list written;
    for (const size_t source : sources) {
      if (ports[bindings.size()].is_written) written.append(tensors[source]);
      bind(addresses[source]);
    }
    for (const nb::object& make : allocate) bind(address_of(tensors.emplace_back(make())));
    const nb::object scratch = allocate_workspace ? (*allocate_workspace)() : nb::object();
    const Workspace workspace{scratch.is_valid() ? address_of(scratch) : nullptr, plan.workspace_bytes()};
    if (!current_stream) {
      for (const auto& [name, x] : std::span(bindings).subspan(sources.size()))
        ask_for_huge_pages(x.data, x.elements() * size_of(x.dtype));
      ask_for_huge_pages(workspace.data, workspace.bytes);
    }
    const Stream stream = current_stream ? as_pointer((*current_stream)()) : nullptr;
    {
      const nb::gil_scoped_release unlocked;
      plan.run(bindings, workspace, stream);
    }
    if (!written.empty()) mark_written(written);
  }

  Tensors run_in_order(Tensors tensors) const {
    require(tensors.size() + allocate.size() == plan.ports().size(), "the plan needs a tensor for each port");
    Addresses addresses;
    std::vector<size_t> sources;
    for (const nb::object& tensor : tensors) {
      sources.push_back(addresses.size());
      addresses.push_back(address_of(tensor));
    }
    run(tensors, addresses, sources);
    return tensors;
  }
};

struct Framework {
  std::vector<nb::type_object> tensor_types;
  /// Of objects that are immutable and live for ever.
  std::vector<nb::type_object> constant_types;
  nb::object to_dlpack;
};

// Everything about a call's arguments but the addresses and contents of its tensors.
class Signature {
 public:
  Signature(const Framework& framework, bool tracks_gradients)
      : framework_(framework), tracks_gradients_(tracks_gradients) {
    key.reserve(2048);
    tensors.reserve(32);
    addresses.reserve(32);
  }

  // False if `object` holds something that a key cannot describe.
  bool add(nb::handle object) {
    PyObject* const x = object.ptr();
    const auto is_among = [&](const auto& types) {
      return std::ranges::any_of(types, [&](nb::handle type) { return type.is(object.type()); });
    };
    if (object.is_none() || PyBool_Check(x) || is_among(framework_.constant_types)) return put('c', x);
    if (is_among(framework_.tensor_types)) return add_tensor(object);
    if (PyFloat_CheckExact(x)) return put('f', PyFloat_AsDouble(x));
    if (int64_t value = 0; PyLong_CheckExact(x)) return nb::try_cast(object, value) && put('i', value);
    if (PyUnicode_CheckExact(x)) return add_text(x);
    if (PyTuple_Check(x)) return add_items('(', nb::borrow<nb::tuple>(x));
    if (PyList_CheckExact(x)) return add_items('[', nb::borrow<nb::list>(x));
    return PyDict_CheckExact(x) && add_entries(nb::borrow<nb::dict>(x));
  }

  std::string key;
  Tensors tensors;
  Addresses addresses;

 private:
  // This also ends the walk of a list that holds itself.
  static constexpr size_t kMostKeyBytes = 1 << 15;

  template <class... Values>
  bool put(const Values&... values) {
    (key.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);  // NOLINT(bugprone-sizeof-expression)
    return key.size() <= kMostKeyBytes;
  }

  bool add_text(PyObject* text) {
    Py_ssize_t size = 0;
    const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (bytes == nullptr) throw nb::python_error();
    put('s', size);
    key.append(bytes, size);
    return true;
  }

  template <class Items>
  bool add_items(char kind, const Items& items) {
    if (!put(kind, items.size())) return false;
    for (const nb::handle item : items) {
      if (!add(item)) return false;
    }
    return true;
  }

  bool add_entries(const nb::dict& entries) {
    if (!put('{', entries.size())) return false;
    for (const auto [name, value] : entries) {
      if (!add(name) || !add(value)) return false;
    }
    return true;
  }

  bool add_tensor(nb::handle tensor) {
    static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
    static const nb::handle is_negated = PyUnicode_InternFromString("is_neg");
    const auto earlier = std::ranges::find_if(tensors, [&](nb::handle x) { return x.is(tensor); });
    if (earlier != tensors.end()) return put('=', earlier - tensors.begin());
    if ((tracks_gradients_ && nb::cast<bool>(tensor.attr(requires_grad))) || nb::cast<bool>(tensor.attr(is_negated)()))
      return false;
    nb::object capsule;
    try {
      capsule = framework_.to_dlpack(tensor);
    } catch (const nb::python_error&) {
      return false;  // It has no strided memory. The function itself deals with that.
    }
    const auto& x = *static_cast<const nb::dlpack::dltensor*>(nb::borrow<nb::capsule>(capsule).data("dltensor"));
    if (x.data == nullptr) return false;
    tensors.push_back(nb::borrow(tensor));
    addresses.push_back(static_cast<std::byte*>(x.data) + x.byte_offset);
    const auto misalignment = reinterpret_cast<uintptr_t>(addresses.back()) % TensorSpec::kFullAlignment;
    put('t', x.device, x.dtype, x.ndim, misalignment);
    for (const int64_t* sizes : {x.shape, x.strides})
      key.append(reinterpret_cast<const char*>(sizes), x.ndim * sizeof(int64_t));
    return true;
  }

  const Framework& framework_;
  bool tracks_gradients_;
};

// `pattern` with each integer replaced by the tensor of that number.
nb::object fill(nb::handle pattern, const Tensors& tensors) {
  if (pattern.is_none()) return nb::none();
  if (nb::isinstance<nb::int_>(pattern)) return tensors.at(nb::cast<size_t>(pattern));
  nb::list items;
  for (const nb::handle item : pattern) items.append(fill(item, tensors));
  return nb::isinstance<nb::tuple>(pattern) ? nb::object(nb::tuple(items)) : nb::object(items);
}

class FastPath {
 public:
  FastPath(nb::object function, nb::object record, Framework framework)
      : function_(std::move(function)), record_(std::move(record)), framework_(std::move(framework)) {}

  nb::object call(bool tracks_gradients, int threads, const nb::tuple& arguments, const nb::dict& keywords) {
    Signature signature(framework_, tracks_gradients);
    if (!signature.add(arguments) || !signature.add(keywords)) return function_(*arguments, **keywords);
    signature.add(nb::int_(2 * threads + int{tracks_gradients}));
    const auto found = known_.find(signature.key);
    if (found == known_.end()) {
      auto [result, cached] = nb::cast<std::tuple<nb::object, std::optional<CachedCall>>>(
          record_(function_, signature.tensors, arguments, keywords));
      if (known_.size() >= kMostSignatures) known_.clear();
      known_[signature.key] = cached ? std::make_shared<CachedCall>(std::move(*cached)) : nullptr;
      return result;
    }
    // Another thread may clear the table during the run.
    const std::shared_ptr<const CachedCall> cached = found->second;
    if (!cached) return function_(*arguments, **keywords);
    const auto& [runner, sources, pattern] = *cached;
    runner.run(signature.tensors, signature.addresses, sources);
    return fill(pattern, signature.tensors);
  }

 private:
  using CachedCall = std::tuple<Runner, std::vector<size_t>, nb::object>;
  static constexpr size_t kMostSignatures = 4096;

  nb::object function_, record_;
  Framework framework_;
  std::unordered_map<std::string, std::shared_ptr<const CachedCall>> known_;
};

}  // namespace

void bind_fast_path(nb::module_& module) {
  using Types = std::vector<nb::type_object>;
  using Optional = std::optional<nb::object>;
  nb::class_<Runner>(module, "_Runner", "A plan whose first ports are given, and whose others are allocated.")
      .def(nb::init<Plan, Tensors, Optional, Optional, nb::object>(), "plan"_a, "allocate"_a,
           "allocate_workspace"_a.none(), "current_stream"_a.none(), "mark_written"_a)
      .def("run", &Runner::run_in_order, "tensors"_a,
           nb::sig("def run(self, tensors: list[typing.Any]) -> list[typing.Any]"),
           "Run on tensors that are known to match the first ports. Returns those, then the allocated ones.");
  nb::class_<FastPath>(module, "_FastPath", "Calls a function, or runs the plan that it ran on like arguments before.")
      .def(
          "__init__",
          [](FastPath* self, nb::object function, nb::object record, Types tensors, Types constants,
             nb::object to_dlpack) {
            new (self) FastPath(std::move(function), std::move(record),
                                {std::move(tensors), std::move(constants), std::move(to_dlpack)});
          },
          "function"_a, "record"_a, "tensor_types"_a, "constant_types"_a, "to_dlpack"_a)
      .def("call", &FastPath::call,
           nb::sig("def call(self, tracks_gradients: bool, threads: int, arguments: object, keywords: object, /)"
                   " -> typing.Any"));
}

}  // namespace verglas::python
