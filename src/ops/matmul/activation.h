// The GLU activations and their derivatives, on a float or on a vector of floats.
#pragma once

#include "ops/matmul/codes.h"
#include "verglas/ops/glu.h"

namespace verglas::matmul {

/// x becomes `bound tanh(x / bound)`. A bound of zero means that there is none.
struct Cap {
  float bound = 0, inverse = 0;

  static Cap at(double bound) {
    return bound == 0 ? Cap{} : Cap{static_cast<float>(bound), static_cast<float>(1 / bound)};
  }
};

struct GluOptions {
  Activation activation = Activation::swiglu;
  GluLayout layout = GluLayout::halves;
  float limit = 0, gate_floor = 0, value_floor = 0, offset = 0, slope = 0;
  Cap cap{}, value_cap{};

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
  const auto floor = static_cast<float>(op.lower_limit.value_or(-limit));
  return {.activation = op.activation,
          .layout = op.glu_layout,
          .limit = limit,
          .gate_floor = op.clamp_gate_below ? floor : -kInfinity,
          .value_floor = floor,
          .offset = static_cast<float>(op.offset.value_or(Glu::kDefaultOffset)),
          .slope = static_cast<float>(op.slope.value_or(Glu::kDefaultSlope)),
          .cap = Cap::at(op.cap.value_or(op.activation == Activation::situglu ? Glu::kDefaultCap : 0)),
          .value_cap = Cap::at(op.value_cap.value_or(Glu::kDefaultValueCap))};
}

/// The activation and its derivatives by the gate and by the value.
template <class T>
struct Activated {
  T y, by_gate, by_value;
};

/// Each formula's `of<Math>(options, g, u)` gives an `Activated`. `Math` has an engine's `sigmoid`, `exp` and
/// `reciprocal`. Comparisons are arranged so that a NaN passes through.
namespace formula {

template <class T>
struct Sloped {
  T value, slope;
};

/// u g sigmoid(z), where dz is the derivative of z by g.
template <class Math, class T>
VERGLAS_PORTABLE Activated<T> gated(T g, T u, T z, T dz) {
  const T s = Math::sigmoid(z);
  return {u * (g * s), u * (s + g * (s * (1.0F - s)) * dz), g * s};
}

/// tanh(z) = 2 sigmoid(2 z) - 1. That cancels near zero, where the series takes over.
template <class Math, class T>
VERGLAS_PORTABLE Sloped<T> capped(T x, const Cap& cap) {
  const T z = x * cap.inverse, square = z * z, s = Math::sigmoid(2.0F * z);
  const T near = x * (1.0F + square * (-1.0F / 3 + square * (2.0F / 15 + square * (-17.0F / 315))));
  const T far = cap.bound * (2.0F * s - 1.0F);
  return {square < 0.0625F ? near : far, 4.0F * s * (1.0F - s)};
}

struct Swiglu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& /*options*/, T g, T u) {
    return gated<Math>(g, u, g, T{} + 1.0F);
  }
};

struct ClampedSwiglu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& options, T g, T u) {
    const T zero{};
    const auto clamp = [&](T x, float floor) {
      return x > options.limit ? zero + options.limit : x < floor ? zero + floor : x;
    };
    const auto inside = [&](T x, float floor, T slope) { return x > options.limit ? zero : x < floor ? zero : slope; };
    const T gate = clamp(g, options.gate_floor), value = clamp(u, options.value_floor) + options.offset;
    const Activated<T> a = gated<Math>(gate, value, options.slope * gate, zero + options.slope);
    return {a.y, inside(g, options.gate_floor, a.by_gate), inside(u, options.value_floor, a.by_value)};
  }
};

/// (1 + tanh(t)) / 2 = sigmoid(2 t).
struct Geglu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& /*options*/, T g, T u) {
    constexpr float kLinear = 1.5957691216057308F, kCubic = kLinear * 0.044715F;
    return gated<Math>(g, u, g * (kLinear + kCubic * g * g), kLinear + 3 * kCubic * g * g);
  }
};

/// The normal distribution's tail beyond |g| is exp(-g^2 / 2) times a polynomial in t. That is a minimax fit, with a
/// relative error of 1.3e-7 for as long as the tail is a normal float.
struct GegluErf {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& /*options*/, T g, T u) {
    constexpr float kPeakDensity = 0.3989422804F;
    const T t = Math::reciprocal(1.0F + 0.3015625F * (g < 0.0F ? -g : g)), bell = Math::exp(-0.5F * g * g);
    const T high = -0.0488978736F + t * (0.200181663F + t * (-0.156147778F + t * 0.0360629298F));
    const T tail = bell * t * (0.120257519F + t * (0.121289909F + t * (0.101005167F + t * (0.126248389F + t * high))));
    const T below = g < 0.0F ? tail : 1.0F - tail;
    return {u * (g * below), u * (below + g * bell * kPeakDensity), g * below};
  }
};

struct Situglu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& options, T g, T u) {
    const Sloped<T> gate = capped<Math>(g, options.cap), value = capped<Math>(u, options.value_cap);
    const T s = Math::sigmoid(g), f = gate.value * s;
    return {value.value * f, value.value * s * (gate.slope + gate.value * (1.0F - s)), value.slope * f};
  }
};

struct Srelu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& /*options*/, T g, T /*u*/) {
    const T positive = g < 0.0F ? T{} : g;
    return {positive * positive, 2.0F * positive, T{}};
  }
};

struct CappedSrelu {
  template <class Math, class T>
  VERGLAS_PORTABLE static Activated<T> of(const GluOptions& options, T g, T /*u*/) {
    const Sloped<T> positive = capped<Math>(g < 0.0F ? T{} : g, options.cap);
    return {positive.value * positive.value, 2.0F * positive.value * positive.slope, T{}};
  }
};

}  // namespace formula

/// Calls `use` with the formula of an activation that has no gate.
template <class Use>
VERGLAS_PORTABLE void with_ungated_formula(const GluOptions& options, Use use) {
  if (options.cap.bound == 0) {
    use(formula::Srelu{});
  } else {
    use(formula::CappedSrelu{});
  }
}

/// Calls `use` with the formula that the options choose.
template <class Use>
VERGLAS_PORTABLE void with_formula(const GluOptions& options, Use use) {
  using enum Activation;
  if (options.activation == swiglu) {
    use(formula::Swiglu{});
  } else if (options.activation == clamped_swiglu) {
    use(formula::ClampedSwiglu{});
  } else if (options.activation == srelu) {
    with_ungated_formula(options, use);
  } else if (options.activation == geglu) {
    use(formula::Geglu{});
  } else if (options.activation == geglu_erf) {
    use(formula::GegluErf{});
  } else {
    use(formula::Situglu{});
  }
}

}  // namespace verglas::matmul
