#include "verglas/ops/glu.h"

#include <cmath>

#include "ops/matmul/operands.h"

namespace verglas {
namespace {

template <class O>
void check_clamp(const O& op) {
  if (op.limit) require(*op.limit > 0, "limit is ", *op.limit, ", but it must be positive");
  if (op.offset) require(std::isfinite(*op.offset), "offset is ", *op.offset, ", but it must be finite");
  if (op.slope) require(std::isfinite(*op.slope), "slope is ", *op.slope, ", but it must be finite");
  if (op.lower_limit) {
    const double limit = op.limit.value_or(Glu::kDefaultLimit);
    require(*op.lower_limit < limit, "lower_limit is ", *op.lower_limit, ", but it must be below limit, ", limit);
  }
  if (op.activation == Activation::clamped_swiglu) return;
  constexpr std::string_view kRule = ", but it needs the activation clamped_swiglu";
  require(!op.limit, "limit is given", kRule);
  require(!op.offset, "offset is given", kRule);
  require(!op.slope, "slope is given", kRule);
  require(!op.clamp_gate_below, "clamp_gate_below is true", kRule);
  require(!op.lower_limit, "lower_limit is given", kRule);
}

// The kernels hold a cap and its inverse in float32.
void check_cap(std::string_view name, std::optional<double> cap) {
  if (cap) require(*cap >= 1e-30 && *cap <= 1e30, name, " is ", *cap, ", but it must be from 1e-30 to 1e30");
}

template <class O>
void check_caps(const O& op) {
  check_cap("cap", op.cap);
  check_cap("value_cap", op.value_cap);
  if (op.activation == Activation::situglu) return;
  require(!op.cap || op.activation == Activation::srelu, "cap is given, but it needs the activation situglu or srelu");
  require(!op.value_cap, "value_cap is given, but it needs the activation situglu");
}

// Gives the spec of the forward result.
template <class O>
TensorSpec check_glu(const O& op, const typename O::template Inputs<Operand>& in) {
  check_clamp(op);
  check_caps(op);
  require_axes(in.c, "[M,2I]");
  require_float(in.c);
  matmul::check_factor(in.prob, "[M]", {in.c.shape[0]});
  matmul::check_offsets(in.offsets);

  Dims shape = in.c.shape;
  if (op.activation != Activation::srelu) {
    const int64_t unit = op.glu_layout == GluLayout::interleaved32 ? 64 : 2;
    require(shape[1] % unit == 0, "c has ", shape[1], " columns, but this glu_layout needs a multiple of ", unit);
    shape[1] /= 2;
  }
  return TensorSpec::contiguous(in.c.dtype, shape, in.c.device);
}

}  // namespace

Glu::Outputs<TensorSpec> Glu::infer(const Inputs<Operand>& in) const { return {.y = check_glu(*this, in)}; }

void Glu::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.c.shape[0], read);
}

GluBackward::Outputs<TensorSpec> GluBackward::infer(const Inputs<Operand>& in) const {
  const TensorSpec y = check_glu(*this, in);
  require_shape(in.d_y, "[M,I]", y.shape);
  require_same_dtype(in.d_y, in.c);

  Outputs<TensorSpec> out;
  out.d_c = TensorSpec::contiguous(in.c.dtype, in.c.shape, y.device);
  if (in.prob) out.d_prob = TensorSpec::contiguous(DType::float32, in.prob.shape, y.device);
  if (output_d_bias) {
    out.d_bias =
        TensorSpec::contiguous(DType::float32, {in.offsets ? in.offsets.shape[0] : 1, in.c.shape[1]}, y.device);
  }
  if (output_y) out.y = y;
  return out;
}

void GluBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.c.shape[0], read);
}

}  // namespace verglas
