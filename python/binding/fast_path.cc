#include "fast_path.h"

#include <nanobind/ndarray.h>

#include <set>
#include <unordered_map>

#include "convert.h"
#include "runtime.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace verglas::python {
namespace {

// Everything about a call's arguments but the addresses and contents of its tensors.
class Signature {
 public:
  Signature(const Framework& framework, bool tracks_gradients)
      : framework_(framework), tracks_gradients_(tracks_gradients) {
    key.reserve(2048);
    put(tracks_gradients);
    tensors.reserve(32);
    addresses.reserve(32);
  }

  // False if `object` holds something that a key cannot describe.
  bool add(nb::handle object) {
    PyObject* const x = object.ptr();
    if (object.is_none() || PyBool_Check(x) || object.type().is(framework_.dtype_type)) return put('c', x);
    if (has_type_among(object, framework_.tensor_types)) return add_tensor(object);
    if (PyFloat_CheckExact(x)) return put('f', PyFloat_AsDouble(x));
    if (int64_t value = 0; PyLong_CheckExact(x)) return nb::try_cast(object, value) && put('i', value);
    if (PyUnicode_CheckExact(x)) return add_text(x);
    if (PyTuple_Check(x)) return add_items('(', nb::borrow<nb::tuple>(x));
    if (PyList_CheckExact(x)) return add_items('[', nb::borrow<nb::list>(x));
    return PyDict_CheckExact(x) && add_entries(nb::borrow<nb::dict>(x));
  }

  std::string key;
  Tensors tensors;
  std::vector<void*> addresses;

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
    const auto earlier = std::ranges::find_if(tensors, [&](nb::handle x) { return x.is(tensor); });
    if (earlier != tensors.end()) return put('=', earlier - tensors.begin());
    if (is_negated(tensor)) return false;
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
    put('t', x.device, x.dtype, x.ndim, misalignment, tracks_gradients_ && requires_gradient(tensor));
    for (const int64_t* sizes : {x.shape, x.strides})
      key.append(reinterpret_cast<const char*>(sizes), x.ndim * sizeof(int64_t));
    return true;
  }

  const Framework& framework_;
  bool tracks_gradients_;
};

// `tree` with `change` applied to all in it but tuples, lists, dicts and None.
template <class Change>
nb::object map_leaves(nb::handle tree, const Change& change) {
  if (tree.is_none()) return nb::none();
  if (PyDict_CheckExact(tree.ptr())) {
    nb::dict entries;
    for (const auto [name, value] : nb::borrow<nb::dict>(tree)) entries[name] = map_leaves(value, change);
    return entries;
  }
  if (!PyTuple_CheckExact(tree.ptr()) && !PyList_CheckExact(tree.ptr())) return change(tree);
  nb::list items;
  for (const nb::handle item : tree) items.append(map_leaves(item, change));
  return PyTuple_CheckExact(tree.ptr()) ? nb::object(nb::tuple(items)) : nb::object(items);
}

// How to repeat a call. Its tensors are numbered: those of its signature, then those of the plan's ports.
struct CachedCall {
  Plan plan;
  /// The number of the tensor of each port that is given.
  std::vector<size_t> sources;
  /// The result, with each tensor replaced by its number.
  nb::object pattern;
  /// For a call that needs gradients, with numbers for its operands.
  std::optional<Link> link{};
};

// Null unless the call ran one plan, on all its own tensors, and returned nothing but those and that plan's outputs.
std::shared_ptr<const CachedCall> describe(Tensors tensors, std::span<const Run> runs, nb::handle result) {
  if (runs.size() != 1) return nullptr;
  const Run& run = runs[0];
  bool is_known = true;
  const auto number_of = [&](nb::handle tensor) -> size_t {
    const auto found = std::ranges::find_if(tensors, [&](nb::handle x) { return x.is(tensor); });
    is_known = is_known && found != tensors.end();
    return found - tensors.begin();
  };
  CachedCall cached{.plan = run.plan, .sources = {}, .pattern = {}};
  for (size_t port = 0; port < run.given; ++port) cached.sources.push_back(number_of(run.tensors[port]));
  // A tensor that the plan does not read may have been read on the host, as an option.
  if (std::set(cached.sources.begin(), cached.sources.end()).size() != tensors.size()) return nullptr;
  tensors.insert(tensors.end(), run.tensors.begin(), run.tensors.end());
  const auto numbered = [&](nb::handle leaf) { return nb::cast(number_of(leaf)); };
  cached.pattern = map_leaves(result, numbered);
  if (run.link) {
    cached.link = {run.link->function, run.link->node, map_leaves(run.link->operands, numbered)};
  } else if (std::ranges::any_of(std::span(run.tensors).subspan(run.given), requires_gradient)) {
    return nullptr;  // The dispatcher gave the outputs their derivative.
  }
  return is_known ? std::make_shared<CachedCall>(std::move(cached)) : nullptr;
}

// Collects this thread's runs while it lives.
struct Recording {
  Recording() { Runtime::recording = &runs; }
  Recording(const Recording&) = delete;
  ~Recording() { Runtime::recording = nullptr; }

  std::vector<Run> runs;
};

class FastPath {
 public:
  FastPath(Runtime& runtime, nb::object function) : runtime_(runtime), function_(std::move(function)) {}

  // `settings` holds all else that the function depends on.
  nb::object call(bool tracks_gradients, const nb::tuple& settings, const nb::tuple& arguments,
                  const nb::dict& keywords) {
    const auto call_function = [&] { return call_with(function_, arguments, keywords); };
    if (Runtime::recording != nullptr) return call_function();
    Signature signature(runtime_.framework(), tracks_gradients);
    if (!signature.add(settings) || !signature.add(arguments) || !signature.add(keywords)) return call_function();
    if (const auto found = known_.find(signature.key); found != known_.end()) {
      // Another thread may clear the table during the run.
      const std::shared_ptr<const CachedCall> cached = found->second;
      return cached ? repeat(*cached, signature) : call_function();
    }
    Recording recording;  // NOLINT(misc-const-correctness): the runtime writes it
    nb::object result = call_function();
    if (known_.size() >= kMostSignatures) known_.clear();
    known_[signature.key] = describe(std::move(signature.tensors), recording.runs, result);
    return result;
  }

 private:
  static constexpr size_t kMostSignatures = 4096;

  nb::object repeat(const CachedCall& cached, const Signature& signature) const {
    const std::span<const Port> ports = cached.plan.ports();
    Tensors tensors;
    std::vector<Binding> bindings;
    tensors.reserve(ports.size());
    bindings.reserve(ports.size());
    for (const size_t source : cached.sources) {
      const Port& port = ports[bindings.size()];
      bindings.push_back({port.name, {signature.addresses[source], port.spec}});
      tensors.push_back(signature.tensors[source]);
    }
    runtime_.run(cached.plan, tensors, bindings);
    const size_t arguments = signature.tensors.size();
    const auto tensor_of = [&](nb::handle leaf) {
      const auto number = nb::cast<size_t>(leaf);
      return number < arguments ? signature.tensors[number] : tensors[number - arguments];
    };
    // This changes the outputs in place. Had it made new tensors, `describe` would not have known the result.
    if (cached.link) (*cached.link)(map_leaves(cached.link->operands, tensor_of));
    return map_leaves(cached.pattern, tensor_of);
  }

  Runtime& runtime_;
  nb::object function_;
  std::unordered_map<std::string, std::shared_ptr<const CachedCall>> known_;
};

}  // namespace

void bind_fast_path(nb::module_& module) {
  nb::class_<FastPath>(module, "_FastPath", "Calls a function, or runs the plan that it ran on like arguments before.")
      .def(nb::init<Runtime&, nb::object>(), "runtime"_a, "function"_a, nb::keep_alive<1, 2>())
      .def("call", &FastPath::call,
           nb::sig("def call(self, tracks_gradients: bool, settings: object, arguments: object, keywords: object, /)"
                   " -> typing.Any"));
}

}  // namespace verglas::python
