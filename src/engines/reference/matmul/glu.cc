#include <numbers>

#include "engines/reference/math.h"
#include "engines/reference/matmul/values.h"

namespace verglas::reference {
namespace {

// The activation is f(G) h(U). Each factor comes with its derivative.
struct Factor {
  double value, slope;
};

Factor swish(double x, double a) { return {x * sigmoid(a * x), sigmoid(a * x) * (1 + a * x * sigmoid(-a * x))}; }

Factor capped(double x, double cap) {
  const double t = std::tanh(x / cap);
  return {cap * t, 1 - t * t};
}

template <class O>
Factor clamped(const O& op, double x, bool below) {
  const double limit = op.limit.value_or(Glu::kDefaultLimit), floor = op.lower_limit.value_or(-limit);
  if (x > limit) return {limit, 0};
  return below && x < floor ? Factor{floor, 0} : Factor{x, 1};
}

template <class O>
Factor gate_factor(const O& op, double g) {
  if (op.activation == Activation::swiglu) return swish(g, 1);
  if (op.activation == Activation::srelu) {
    const Factor r = g < 0 ? Factor{0, 0} : op.cap ? capped(g, *op.cap) : Factor{g, 1};
    return {r.value * r.value, 2 * r.value * r.slope};
  }
  if (op.activation == Activation::clamped_swiglu) {
    const Factor gate = clamped(op, g, op.clamp_gate_below);
    const Factor f = swish(gate.value, op.slope.value_or(Glu::kDefaultSlope));
    return {f.value, f.slope * gate.slope};
  }
  if (op.activation == Activation::situglu) {
    const Factor gate = capped(g, op.cap.value_or(Glu::kDefaultCap));
    return {gate.value * sigmoid(g), sigmoid(g) * (gate.slope + gate.value * sigmoid(-g))};
  }
  if (op.activation == Activation::geglu_erf) {
    const double below = std::erfc(-g / std::numbers::sqrt2) / 2;
    return {g * below, below + g * std::exp(-g * g / 2) / std::sqrt(2 * std::numbers::pi)};
  }
  const double c = std::sqrt(2 / std::numbers::pi), t = std::tanh(c * (g + 0.044715 * g * g * g));
  return {g * (1 + t) / 2, (1 + t) / 2 + g * (1 - t * t) / 2 * c * (1 + 3 * 0.044715 * g * g)};
}

template <class O>
Factor value_factor(const O& op, double u) {
  if (op.activation == Activation::srelu) return {1, 0};
  if (op.activation == Activation::situglu) return capped(u, op.value_cap.value_or(Glu::kDefaultValueCap));
  if (op.activation != Activation::clamped_swiglu) return {u, 1};
  const Factor value = clamped(op, u, true);
  return {value.value + op.offset.value_or(Glu::kDefaultOffset), value.slope};
}

// The columns of gate j and value j.
template <class O>
std::pair<int64_t, int64_t> columns_of(const O& op, int64_t j, int64_t width) {
  if (op.activation == Activation::srelu) return {j, j};
  if (op.glu_layout == GluLayout::halves) return {j, width + j};
  const int64_t block = op.glu_layout == GluLayout::interleaved32 ? 32 : 1, gate = j / block * 2 * block + j % block;
  return {gate, gate + block};
}

void forward(const Glu& op, const Glu::Inputs<TensorView>& in, const Glu::Outputs<TensorView>& out) {
  const std::vector<int64_t> experts = experts_of_rows(in.offsets, in.c.shape[0]);
  host::fill(out.y, 0);
  for (int64_t m = 0; m < in.c.shape[0] && experts[m] >= 0; ++m) {
    for (int64_t j = 0; j < out.y.shape[1]; ++j) {
      const auto [g, u] = columns_of(op, j, out.y.shape[1]);
      const double y = gate_factor(op, host::at(in.c, m, g)).value * value_factor(op, host::at(in.c, m, u)).value;
      host::put(out.y, factor_at(in.prob, m) * y, m, j);
    }
  }
}

void backward(const GluBackward& op, const GluBackward::Inputs<TensorView>& in,
              const GluBackward::Outputs<TensorView>& out) {
  const std::vector<int64_t> experts = experts_of_rows(in.offsets, in.c.shape[0]);
  for (const TensorView* x : {&out.d_c, &out.d_prob, &out.d_bias, &out.y}) {
    if (*x) host::fill(*x, 0);
  }
  for (int64_t m = 0; m < in.c.shape[0] && experts[m] >= 0; ++m) {
    const double prob = factor_at(in.prob, m);
    double dprob = 0;
    for (int64_t j = 0; j < in.d_y.shape[1]; ++j) {
      const auto [g, u] = columns_of(op, j, in.d_y.shape[1]);
      const Factor f = gate_factor(op, host::at(in.c, m, g)), h = value_factor(op, host::at(in.c, m, u));
      const double dy = host::at(in.d_y, m, j);
      dprob += dy * f.value * h.value;
      host::put(out.d_c, prob * dy * f.slope * h.value, m, g);
      if (u != g) host::put(out.d_c, prob * dy * f.value * h.slope, m, u);
      if (out.y) host::put(out.y, prob * f.value * h.value, m, j);
    }
    if (out.d_prob) host::put(out.d_prob, dprob, m);
  }
  for (int64_t n = 0; out.d_bias && n < in.c.shape[1]; ++n) {
    std::vector<double> sums(out.d_bias.shape[0]);
    for (int64_t m = 0; m < in.c.shape[0] && experts[m] >= 0; ++m) sums[experts[m]] += host::at(out.d_c, m, n);
    for (size_t e = 0; e < sums.size(); ++e) host::put(out.d_bias, sums[e], e, n);
  }
}

}  // namespace

void add_glu(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<Glu>(forward));
  kernels.push_back(kernel_of<GluBackward>(backward));
}

}  // namespace verglas::reference
