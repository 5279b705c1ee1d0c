// The GLU activations and their derivatives, on a float or on a vector of floats.
#pragma once

#include "ops/matmul/codes.h"
#include "verglas/ops/glu.h"

namespace verglas::matmul {

struct GluOptions {
  Activation activation = Activation::swiglu;
  GluLayout layout = GluLayout::halves;
  float limit = 0, gate_floor = 0, offset = 0, slope = 0;

  VERGLAS_PORTABLE bool is_gated() const { return activation != Activation::srelu; }

  /// The column of c that holds gate j, and the distance from there to its value, among `width` of each.
  VERGLAS_PORTABLE int64_t gate_column(int64_t j) const {
    if (!is_gated() || layout == GluLayout::halves) return j;
    return layout == GluLayout::interleaved ? 2 * j : j + (j & ~int64_t{31});
  }
  VERGLAS_PORTABLE int64_t value_distance(int64_t width) const {
    return layout == GluLayout::halves ? width : layout == GluLayout::interleaved ? 1 : 32;
  }
};

/// `op` is a `Glu` or a `GluBackward`.
template <class O>
GluOptions glu_options(const O& op) {
  const auto limit = static_cast<float>(op.limit.value_or(Glu::kDefaultLimit));
  return {.activation = op.activation,
          .layout = op.glu_layout,
          .limit = limit,
          .gate_floor = op.clamp_gate_below ? -limit : -kInfinity,
          .offset = static_cast<float>(op.offset.value_or(Glu::kDefaultOffset)),
          .slope = static_cast<float>(op.slope.value_or(Glu::kDefaultSlope))};
}

/// The activation and its derivatives by the gate and by the value.
template <class T>
struct Activated {
  T y, by_gate, by_value;
};

/// Every gated form is u g sigmoid(z(g)). Comparisons are arranged so that a NaN passes through.
template <Activation A, class T, class Sigmoid>
VERGLAS_PORTABLE Activated<T> activate(const GluOptions& options, T g, T u, Sigmoid sigmoid) {
  const T zero{};
  const auto gated = [&](T gate, T value, T z, T dz) {
    const T s = sigmoid(z);
    return Activated<T>{value * (gate * s), value * (s + gate * (s * (1.0F - s)) * dz), gate * s};
  };
  if constexpr (A == Activation::swiglu) {
    return gated(g, u, g, zero + 1.0F);
  } else if constexpr (A == Activation::geglu) {
    // (1 + tanh(t)) / 2 = sigmoid(2 t).
    constexpr float kLinear = 1.5957691216057308F, kCubic = kLinear * 0.044715F;
    return gated(g, u, g * (kLinear + kCubic * g * g), kLinear + 3 * kCubic * g * g);
  } else if constexpr (A == Activation::clamped_swiglu) {
    const auto clamp = [&](T x, float floor) {
      return x > options.limit ? zero + options.limit : x < floor ? zero + floor : x;
    };
    const auto inside = [&](T x, float floor, T slope) { return x > options.limit ? zero : x < floor ? zero : slope; };
    const T gate = clamp(g, options.gate_floor);
    const Activated<T> a =
        gated(gate, clamp(u, -options.limit) + options.offset, options.slope * gate, zero + options.slope);
    return {a.y, inside(g, options.gate_floor, a.by_gate), inside(u, -options.limit, a.by_value)};
  } else {
    const T positive = g < 0.0F ? zero : g;
    return {positive * positive, 2.0F * positive, zero};
  }
}

/// Calls `use` with the activation as a compile-time constant.
template <class Use>
VERGLAS_PORTABLE void with_activation(Activation activation, Use use) {
  using enum Activation;
  if (activation == swiglu) {
    use(std::integral_constant<Activation, swiglu>{});
  } else if (activation == clamped_swiglu) {
    use(std::integral_constant<Activation, clamped_swiglu>{});
  } else if (activation == geglu) {
    use(std::integral_constant<Activation, geglu>{});
  } else {
    use(std::integral_constant<Activation, srelu>{});
  }
}

}  // namespace verglas::matmul
