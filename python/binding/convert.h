// Turns Python objects into the library's types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <map>
#include <optional>

#include "verglas/plan.h"

namespace verglas::python {

using Sizes = std::vector<int64_t>;
using Arrays = std::map<std::string, nanobind::object>;

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python passes addresses as integers
inline void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

/// A string that lives for ever, to name an attribute with.
inline nanobind::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

/// A subclass does not count.
inline bool has_type_among(nanobind::handle object, std::span<const nanobind::type_object> types) {
  return std::ranges::any_of(types, [&](nanobind::handle type) { return type.is(object.type()); });
}

/// A DLPack array, kept alive while its view is in use.
struct ImportedArray {
  nanobind::ndarray<nanobind::ro> owner;
  TensorView view;
};

/// The memory of one run, and a stream on which it is ready. It borrows the names of `tensors`.
struct BoundArrays {
  BoundArrays(const Plan& plan, const Arrays& tensors, nanobind::handle scratch, std::optional<uintptr_t> given_stream);

  std::vector<ImportedArray> owners;
  std::vector<Binding> bindings;
  Workspace workspace;
  Stream stream = nullptr;
};

/// A DLPack array that borrows the view's memory.
nanobind::object export_array(const TensorView& view);

// `name` is what an error calls the object.
ImportedArray import_array(std::string_view name, nanobind::handle object, bool writable);
DType parse_dtype(std::string_view name, std::string_view dtype);
/// "cpu", "cuda" or "cuda:N".
Device parse_device(std::string_view name, std::string_view device);
OptionValue parse_option(std::string_view name, nanobind::handle object);

/// `function(*arguments, **keywords)`, with no copy of the tuple or the dict.
nanobind::object call_with(nanobind::handle function, nanobind::handle arguments, nanobind::handle keywords);

nanobind::typed<nanobind::tuple, int64_t, nanobind::ellipsis> to_tuple(const Dims& dims);

}  // namespace verglas::python
