// More widths N of wgmma: the odd multiples of 8 that the 16-bit GEMM takes.
#pragma once

#include "engines/hopper/ptx/wgmma_shapes.cuh"

namespace verglas::hopper::detail {

#define VERGLAS_SUMS_104 VERGLAS_SUMS_96 ",%48,%49,%50,%51"
#define VERGLAS_SUMS_120 VERGLAS_SUMS_112 ",%56,%57,%58,%59"
#define VERGLAS_SUMS_136 VERGLAS_SUMS_128 ",%64,%65,%66,%67"
#define VERGLAS_SUMS_152 VERGLAS_SUMS_144 ",%72,%73,%74,%75"
#define VERGLAS_BIND_104(i) VERGLAS_BIND_96(i), VERGLAS_BIND_8((i) + 48)
#define VERGLAS_BIND_120(i) VERGLAS_BIND_112(i), VERGLAS_BIND_8((i) + 56)
#define VERGLAS_BIND_136(i) VERGLAS_BIND_128(i), VERGLAS_BIND_8((i) + 64)
#define VERGLAS_BIND_152(i) VERGLAS_BIND_144(i), VERGLAS_BIND_8((i) + 72)

VERGLAS_WGMMA(104, "%52", "%53", "%54", "%55", "%56", "%57", "%58")
VERGLAS_WGMMA(120, "%60", "%61", "%62", "%63", "%64", "%65", "%66")
VERGLAS_WGMMA(136, "%68", "%69", "%70", "%71", "%72", "%73", "%74")
VERGLAS_WGMMA(152, "%76", "%77", "%78", "%79", "%80", "%81", "%82")

}  // namespace verglas::hopper::detail
