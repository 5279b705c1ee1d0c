#include <numbers>

#include "engines/reference/math.h"
#include "engines/reference/matmul/values.h"

namespace verglas::reference {
namespace {

// The activation is f(G) h(U). Each factor comes with its derivative.
struct Factor {
  double value, slope;
};

template <class O>
Factor gate_factor(const O& op, double g) {
  const auto swish = [](double x, double a) {
    return Factor{x * sigmoid(a * x), sigmoid(a * x) * (1 + a * x * sigmoid(-a * x))};
  };
  if (op.activation == Activation::swiglu) return swish(g, 1);
  if (op.activation == Activation::srelu) return g < 0 ? Factor{0, 0} : Factor{g * g, 2 * g};
  if (op.activation == Activation::clamped_swiglu) {
    const double limit = op.limit.value_or(Glu::kDefaultLimit), slope = op.slope.value_or(Glu::kDefaultSlope);
    if (g > limit || (op.clamp_gate_below && g < -limit)) return {swish(std::copysign(limit, g), slope).value, 0};
    return swish(g, slope);
  }
  const double c = std::sqrt(2 / std::numbers::pi), t = std::tanh(c * (g + 0.044715 * g * g * g));
  return {g * (1 + t) / 2, (1 + t) / 2 + g * (1 - t * t) / 2 * c * (1 + 3 * 0.044715 * g * g)};
}

template <class O>
Factor value_factor(const O& op, double u) {
  if (op.activation == Activation::srelu) return {1, 0};
  if (op.activation != Activation::clamped_swiglu) return {u, 1};
  const double limit = op.limit.value_or(Glu::kDefaultLimit), offset = op.offset.value_or(Glu::kDefaultOffset);
  return std::abs(u) > limit ? Factor{std::copysign(limit, u) + offset, 0} : Factor{u + offset, 1};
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
