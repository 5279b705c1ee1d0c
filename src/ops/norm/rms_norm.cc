#include "verglas/ops/rms_norm.h"

#include <cmath>

#include "ops/check.h"

namespace verglas {
namespace {

void check_norm(double eps, const Operand& x, const Operand& weight, std::initializer_list<const Operand*> like_x) {
  require(std::isfinite(eps) && eps >= 0, "eps is ", eps, ", but it must be finite and not negative");
  require_present(x);
  require(x.rank() >= 1, "x has shape ", x.shape, ", but it must be [...,D]");
  require_float(x);
  if (weight) require_shape(weight, "[D]", {x.shape[-1]});
  require_float(weight);
  for (const Operand* other : like_x) {
    if (*other) require_shape(*other, "x's shape", x.shape);
    require_same_dtype(*other, x);
  }
}

void check_groups(std::optional<int64_t> group_size, const Operand& x) {
  if (!group_size) return;
  require(*group_size > 0 && x.shape[-1] % *group_size == 0, "group_size is ", *group_size, ", but it must divide x's ",
          x.shape[-1], " channels");
  require(x.rank() < Dims::kMaxRank, "x has ", x.rank(), " axes, but with group_size it must have fewer");
}

}  // namespace

RmsNorm::Outputs<TensorSpec> RmsNorm::infer(const Inputs<Operand>& in) const {
  check_norm(eps, in.x, in.weight, {&in.gate, &in.residual});
  check_groups(group_size, in.x);
  return {.y = dense_like(in.x), .sum = dense_like(in.residual)};
}

RmsNormBackward::Outputs<TensorSpec> RmsNormBackward::infer(const Inputs<Operand>& in) const {
  check_norm(eps, in.x, in.weight, {&in.gate, &in.d_y, &in.d_sum});
  check_groups(group_size, in.x);
  require_present(in.d_y);
  return {.d_x = dense_like(in.x), .d_weight = dense_like(in.weight), .d_gate = dense_like(in.gate)};
}

}  // namespace verglas
