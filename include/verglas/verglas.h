// All of Verglas's public interface.
#pragma once

#include "verglas/autotune.h"
#include "verglas/builtin.h"
#include "verglas/graph.h"
#include "verglas/ops/b2b_causal_conv1d.h"
#include "verglas/ops/causal_conv1d.h"
#include "verglas/ops/delta_layer.h"
#include "verglas/ops/delta_mixer.h"
#include "verglas/ops/delta_rule.h"
#include "verglas/ops/glu.h"
#include "verglas/ops/hadamard.h"
#include "verglas/ops/matmul.h"
#include "verglas/ops/moe.h"
#include "verglas/ops/quantize.h"
#include "verglas/ops/rms_norm.h"
#include "verglas/ops/route.h"
#include "verglas/plan_cache.h"
