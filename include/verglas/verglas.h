// All of Verglas's public interface.
#pragma once

#include "verglas/builtin.h"
#include "verglas/graph.h"
#include "verglas/ops/delta_rule.h"
