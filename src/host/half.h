#pragma once

namespace verglas::host {

/// IEEE float16. On Arm, C++ has `_Float16` only from GCC 13 on.
#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

}  // namespace verglas::host
