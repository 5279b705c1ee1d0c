#pragma once

#include <algorithm>
#include <cmath>

namespace verglas::reference {

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double silu(double x) { return x * sigmoid(x); }

inline double silu_slope(double x) { return sigmoid(x) * (1 + x * sigmoid(-x)); }

inline double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace verglas::reference
