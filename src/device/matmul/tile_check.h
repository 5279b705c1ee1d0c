#pragma once

#include "ops/matmul/work.h"

namespace verglas::matmul {

/// Whether `launch_tile_table` completes the check of the work's indices: after a fault it poisons the results and
/// lists no tiles. A weight gradient has no such table, and the kernels of dprob and dbias would write over the NaN.
inline bool is_checked_by_tile_table(const Work& work) {
  return work.gemm && !work.gemm->is_wgrad && !work.dprob && !work.dbias;
}

}  // namespace verglas::matmul
