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

void forward(const RmsNorm& op, const RmsNorm::Inputs<TensorView>& in, const RmsNorm::Outputs<TensorView>& out) {
  const int64_t width = in.x.shape[-1];
  for (int64_t row = 0; row < rms::row_count(in.x); ++row) {
    Row x = load(in.x, row);
    if (in.residual) {
      std::ranges::transform(x, load(in.residual, row), x.begin(), std::plus{});
      store(out.sum, row, x);
      x = load(out.sum, row);
    }
    const double scale = 1 / std::sqrt(mean_product(x, x) + op.eps);
    const Row gate = in.gate ? load(in.gate, row) : Row();
    for (int64_t i = 0; i < width; ++i) {
      x[i] *= scale * weight_at(in.weight, op.zero_centered, i) * (in.gate ? activate(op.gate_activation, gate[i]) : 1);
    }
    store(out.y, row, x);
  }
}

void backward(const RmsNormBackward& op, const RmsNormBackward::Inputs<TensorView>& in,
              const RmsNormBackward::Outputs<TensorView>& out) {
  const int64_t width = in.x.shape[-1];
  Row dweight(width);
  for (int64_t row = 0; row < rms::row_count(in.x); ++row) {
    Row unit = load(in.x, row);
    const double scale = 1 / std::sqrt(mean_product(unit, unit) + op.eps);
    for (double& value : unit) value *= scale;

    const Row dy = load(in.d_y, row);
    const Row gate = in.gate ? load(in.gate, row) : Row(width);
    Row dunit(width), dgate(width);
    for (int64_t i = 0; i < width; ++i) {
      const double w = weight_at(in.weight, op.zero_centered, i);
      const double opening = in.gate ? activate(op.gate_activation, gate[i]) : 1;
      dunit[i] = dy[i] * w * opening;
      dweight[i] += dy[i] * unit[i] * opening;
      dgate[i] = dy[i] * unit[i] * w * slope(op.gate_activation, gate[i]);
    }
    const double along = mean_product(dunit, unit);
    Row dx = in.d_sum ? load(in.d_sum, row) : Row(width);
    for (int64_t i = 0; i < width; ++i) dx[i] += scale * (dunit[i] - along * unit[i]);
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
