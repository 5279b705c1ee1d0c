// RMS norm, one row at a time.
#include <numeric>

#include "engines/reference/engine.h"
#include "engines/reference/math.h"
#include "host/elements.h"
#include "ops/norm/rows.h"

namespace verglas::reference {
namespace {

using Row = std::vector<double>;

int64_t offset_in(const TensorView& x, int64_t row, int64_t i) { return rms::row_offset(x, row) + i * x.strides[-1]; }

Row load(const TensorView& x, int64_t row) {
  Row values(x.shape[-1]);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = host::load(x, offset_in(x, row, i));
  return values;
}

void store(const TensorView& x, int64_t row, const Row& values) {
  for (int64_t i = 0; x && i < std::ssize(values); ++i) host::store(x, offset_in(x, row, i), values[i]);
}

double mean_product(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / static_cast<double>(a.size());
}

double weight_at(const TensorView& weight, bool zero_centered, int64_t i) {
  return weight ? host::at(weight, i) + (zero_centered ? 1 : 0) : 1;
}

double activate(GateActivation activation, double z) {
  return activation == GateActivation::silu ? silu(z) : sigmoid(z);
}

double slope(GateActivation activation, double z) {
  return activation == GateActivation::silu ? silu_slope(z) : sigmoid(z) * sigmoid(-z);
}

// The factors that the gate applies before the norm and after it. One of them is 1.
struct Opening {
  double before = 1, after = 1;

  template <class O>
  Opening(const O& op, const Row& gate, int64_t i) {
    if (!gate.empty()) (op.norm_before_gate ? after : before) = activate(op.gate_activation, gate[i]);
  }
};

// Replaces x by what the weight multiplies, and returns the scale that normalised it.
template <class O>
double normalise(const O& op, Row& x, const Row& gate) {
  for (int64_t i = 0; i < std::ssize(x); ++i) x[i] *= Opening(op, gate, i).before;
  const double scale = 1 / std::sqrt(mean_product(x, x) + op.eps);
  for (double& value : x) value *= scale;
  return scale;
}

void forward(const RmsNorm& op, const RmsNorm::Inputs<TensorView>& inputs,
             const RmsNorm::Outputs<TensorView>& outputs) {
  const auto in = rms::in_groups(op, inputs);
  const auto out = rms::in_groups(op, outputs);
  const int64_t width = in.x.shape[-1];
  for (int64_t row = 0; row < rms::row_count(in.x); ++row) {
    Row x = load(in.x, row);
    if (in.residual) {
      std::ranges::transform(x, load(in.residual, row), x.begin(), std::plus{});
      store(out.sum, row, x);
      x = load(out.sum, row);
    }
    const Row gate = in.gate ? load(in.gate, row) : Row();
    normalise(op, x, gate);
    const int64_t first = row % rms::weight_groups(in) * width;
    for (int64_t i = 0; i < width; ++i)
      x[i] *= weight_at(in.weight, op.zero_centered, first + i) * Opening(op, gate, i).after;
    store(out.y, row, x);
  }
}

void backward(const RmsNormBackward& op, const RmsNormBackward::Inputs<TensorView>& inputs,
              const RmsNormBackward::Outputs<TensorView>& outputs) {
  const auto in = rms::in_groups(op, inputs);
  const auto out = rms::in_groups(op, outputs);
  const int64_t width = in.x.shape[-1];
  Row dweight(rms::weight_groups(in) * width);
  for (int64_t row = 0; row < rms::row_count(in.x); ++row) {
    const Row x = load(in.x, row), dy = load(in.d_y, row), gate = in.gate ? load(in.gate, row) : Row();
    Row unit = x, dunit(width), dgate(width);
    const double scale = normalise(op, unit, gate);
    const int64_t first = row % rms::weight_groups(in) * width;
    const auto w = [&](int64_t i) { return weight_at(in.weight, op.zero_centered, first + i); };
    for (int64_t i = 0; i < width; ++i) {
      dunit[i] = dy[i] * w(i) * Opening(op, gate, i).after;
      dweight[first + i] += dy[i] * unit[i] * Opening(op, gate, i).after;
    }
    const double along = mean_product(dunit, unit);
    Row dx = in.d_sum ? load(in.d_sum, row) : Row(width);
    for (int64_t i = 0; i < width; ++i) {
      const double through_norm = scale * (dunit[i] - along * unit[i]);
      dx[i] += through_norm * Opening(op, gate, i).before;
      if (in.gate)
        dgate[i] =
            (op.norm_before_gate ? dy[i] * unit[i] * w(i) : through_norm * x[i]) * slope(op.gate_activation, gate[i]);
    }
    store(out.d_x, row, dx);
    store(out.d_gate, row, dgate);
  }
  store(out.d_weight, 0, dweight);
}

}  // namespace

void add_rms_norm(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<RmsNorm>(forward));
  kernels.push_back(kernel_of<RmsNormBackward>(backward));
}

}  // namespace verglas::reference
