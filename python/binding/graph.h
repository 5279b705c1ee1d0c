// Building graphs, and planning them.
#pragma once

#include <nanobind/nanobind.h>

namespace verglas::python {

void bind_graph(nanobind::module_& module);

}  // namespace verglas::python
