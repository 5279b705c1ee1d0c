// Engines that are written in Python, and the ops and nodes that they see.
#pragma once

#include <nanobind/nanobind.h>

namespace verglas::python {

void bind_engines(nanobind::module_& module);

}  // namespace verglas::python
