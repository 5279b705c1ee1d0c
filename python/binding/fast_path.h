// Runs plans on a framework's tensors with little host time. The framework is known only through the callables given.
#pragma once

#include <nanobind/nanobind.h>

namespace verglas::python {

void bind_fast_path(nanobind::module_& module);

}  // namespace verglas::python
