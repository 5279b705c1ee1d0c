// Turns Python objects into the library's types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "verglas/op.h"

namespace verglas::python {

/// A DLPack array, kept alive while its view is in use.
struct ImportedArray {
  nanobind::ndarray<nanobind::ro> owner;
  TensorView view;
};

// `name` is what an error calls the object.
ImportedArray import_array(std::string_view name, nanobind::handle object, bool writable);
DType parse_dtype(std::string_view name, std::string_view dtype);
/// "cpu", "cuda" or "cuda:N".
Device parse_device(std::string_view name, std::string_view device);
OptionValue parse_option(std::string_view name, nanobind::handle object);

nanobind::typed<nanobind::tuple, int64_t, nanobind::ellipsis> to_tuple(const Dims& dims);

}  // namespace verglas::python
