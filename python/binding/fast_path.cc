#include "fast_path.h"

#include <nanobind/ndarray.h>

#include <deque>
#include <unordered_map>
#include <unordered_set>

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
    key.reserve(kSmallBytes);
    layouts_.reserve(kSmallBytes / sizeof(int64_t));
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

  // Appends the tensors' layouts to the key, and returns the size of what comes before them.
  size_t finish() {
    const size_t size = key.size();
    key.append(reinterpret_cast<const char*>(layouts_.data()), layouts_.size() * sizeof(int64_t));
    return size;
  }

  // The tensors without their dtypes and devices. Asking Python again would take as long as a small plan does.
  std::vector<TensorView> layouts() const {
    std::vector<TensorView> views;
    views.reserve(2 * addresses.size());
    for (const int64_t* at = layouts_.data(); const void* address : addresses) {
      const int64_t rank = at[0], *shape = at + 2, *strides = shape + rank;
      TensorSpec x{.shape = Dims(std::span(shape, rank)), .strides = Dims(std::span(strides, rank))};
      // PyTorch 2.8 exports a stride of 1 for every axis of size 1.
      for (int axis = x.rank() - 2; axis >= 0; --axis) {
        if (x.shape[axis] == 1 && x.strides[axis] == 1) x.strides[axis] = x.shape[axis + 1] * x.strides[axis + 1];
      }
      views.emplace_back(address, x);
      at = strides + rank;
    }
    return views;
  }

  std::string key;
  Tensors tensors;
  std::vector<void*> addresses;

 private:
  // malloc is quickest up to this size.
  static constexpr size_t kSmallBytes = 1000;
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
    put('t', x.device, x.dtype, x.ndim, tracks_gradients_ && requires_gradient(tensor));
    layouts_.insert(layouts_.end(), {x.ndim, static_cast<int64_t>(misalignment)});
    for (const int64_t* sizes : {x.shape, x.strides}) layouts_.insert(layouts_.end(), sizes, sizes + x.ndim);
    return true;
  }

  const Framework& framework_;
  bool tracks_gradients_;
  // Each tensor's rank, misalignment, shape and strides.
  std::vector<int64_t> layouts_;
};

class FastPath {
 public:
  FastPath(Runtime& runtime, nb::object function, bool ignores_layouts)
      : runtime_(runtime), function_(std::move(function)), ignores_layouts_(ignores_layouts) {}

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
  static constexpr size_t kMostSignatures = 4096, kMostOnTrial = 16;

  // Null stands for a call that cannot be repeated. Another thread may clear a table whenever Python runs.
  using Table = std::unordered_map<std::string, std::shared_ptr<const CachedCall>>;

  static void store(Table& table, const std::string& key, std::shared_ptr<const CachedCall> call) {
    if (table.size() >= kMostSignatures) table.clear();
    table[key] = std::move(call);
  }

  // Most new shapes serve one step of a model. Keeping the plans of them all would grow the heap at each step, which
  // takes as long as planning does. So, as in a 2Q cache, a shape is dropped after a few others, and stays if it comes
  // back.
  void make_room_for(const std::string& key) {
    if (dropped_.contains(std::hash<std::string>{}(key))) return;
    on_trial_.push_back(key);
    if (on_trial_.size() <= kMostOnTrial) return;
    const std::string oldest = std::move(on_trial_.front());
    on_trial_.pop_front();
    if (dropped_.size() >= kMostSignatures) dropped_.clear();
    dropped_.insert(std::hash<std::string>{}(oldest));
    known_.erase(oldest);
  }

  // A call that differs from an earlier one in its layouts alone needs only new plans.
  std::shared_ptr<const CachedCall> plan_like_earlier(const Signature& signature, size_t kind_bytes) {
    const auto found = kinds_.find(signature.key.substr(0, kind_bytes));
    if (found == kinds_.end()) return nullptr;
    const std::shared_ptr<const CachedCall> earlier = found->second;
    make_room_for(signature.key);
    std::shared_ptr<const CachedCall> call = earlier->planned_for(signature.layouts());
    if (call) store(known_, signature.key, call);
    return call;
  }

  nb::object repeat_or_record(Signature& signature, bool is_described, size_t most_runs, const auto& call_function,
                              const auto& drop_arguments) {
    const size_t kind_bytes = signature.finish();
    const bool may_cache = is_described && Recording::current() == nullptr;
    const auto found = may_cache ? known_.find(signature.key) : known_.end();
    const bool is_new = may_cache && found == known_.end();
    std::shared_ptr<const CachedCall> cached = found != known_.end() ? found->second : nullptr;
    if (is_new) cached = plan_like_earlier(signature, kind_bytes);
    if (cached) {
      drop_arguments();
      return cached->repeat(runtime_, std::move(signature.tensors), std::move(signature.addresses));
    }
    std::optional<Recording> recording;
    if (is_new) recording.emplace(signature.tensors);
    signature.tensors.clear();  // The function may want to free one early.
    nb::object result = call_function();
    if (!recording) return result;
    cached = recording->finish(result, most_runs);
    store(known_, signature.key, cached);
    if (cached && ignores_layouts_) store(kinds_, signature.key.substr(0, kind_bytes), cached);
    return result;
  }

  Runtime& runtime_;
  nb::object function_;
  bool ignores_layouts_;
  // By the whole signature, and by the signature without layouts.
  Table known_, kinds_;
  // The latest signatures that were planned like an earlier one, and the hashes of those before them.
  std::deque<std::string> on_trial_;
  std::unordered_set<size_t> dropped_;
};

}  // namespace

void bind_fast_path(nb::module_& module) {
  nb::class_<FastPath>(module, "_FastPath", "Calls a function, or runs the plan that it ran on like arguments before.")
      .def(nb::init<Runtime&, nb::object, bool>(), "runtime"_a, "function"_a, "ignores_layouts"_a,
           nb::keep_alive<1, 2>())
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
