#include "fast_path.h"

#include <nanobind/ndarray.h>

#include <unordered_map>

#include "convert.h"
#include "recording.h"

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

class FastPath {
 public:
  FastPath(Runtime& runtime, nb::object function) : runtime_(runtime), function_(std::move(function)) {}

  // `settings` holds all else that the function depends on.
  nb::object call(bool tracks_gradients, const nb::tuple& settings, const nb::tuple& arguments,
                  const nb::dict& keywords) {
    const auto call_function = [&] { return call_with(function_, arguments, keywords); };
    Signature signature(runtime_.framework(), tracks_gradients);
    const bool is_described = signature.add(settings) && signature.add(arguments) && signature.add(keywords);
    return repeat_or_record(signature, is_described, 1, call_function, [] {});
  }

  nb::object consume(nb::handle context, nb::handle settings, nb::list tensors) {
    Signature signature(runtime_.framework(), false);
    const bool is_described = signature.add(settings) && signature.add(tensors);
    return repeat_or_record(
        signature, is_described, SIZE_MAX, [&] { return function_(context, tensors); }, [&] { tensors.clear(); });
  }

 private:
  static constexpr size_t kMostSignatures = 4096;

  nb::object repeat_or_record(Signature& signature, bool is_described, size_t most_runs, const auto& call_function,
                              const auto& drop_arguments) {
    const bool may_cache = is_described && Recording::current() == nullptr;
    const auto found = may_cache ? known_.find(signature.key) : known_.end();
    // Another thread may clear the table during the run.
    if (const std::shared_ptr<const CachedCall> cached = found != known_.end() ? found->second : nullptr) {
      drop_arguments();
      return cached->repeat(runtime_, std::move(signature.tensors), std::move(signature.addresses));
    }
    std::optional<Recording> recording;
    if (may_cache && found == known_.end()) recording.emplace(signature.tensors);
    signature.tensors.clear();  // The function may want to free one early.
    nb::object result = call_function();
    if (!recording) return result;
    if (known_.size() >= kMostSignatures) known_.clear();
    known_[signature.key] = recording->finish(result, most_runs);
    return result;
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
                   " -> typing.Any"))
      .def("consume", &FastPath::consume,
           nb::sig("def consume(self, context: object, settings: object, tensors: object, /) -> typing.Any"),
           "`function(context, tensors)`, outside autograd, where `context` is the same in every call. It may run "
           "several\n"
           "plans. The list is emptied, so that each tensor can be freed after its last use.");
}

}  // namespace verglas::python
