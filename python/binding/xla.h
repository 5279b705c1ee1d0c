// The one handler through which XLA runs any op.
#pragma once

#include <nanobind/nanobind.h>

namespace verglas::python {

void bind_xla(nanobind::module_& module);

}  // namespace verglas::python
