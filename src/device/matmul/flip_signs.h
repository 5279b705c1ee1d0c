#pragma once

#include "verglas/engine.h"

namespace verglas::matmul {

Kernel flip_signs_kernel();

}  // namespace verglas::matmul
