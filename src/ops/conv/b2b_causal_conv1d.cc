#include "ops/check.h"
#include "ops/conv/sizes.h"

namespace verglas {
namespace {

// Returns the shape of y.
template <class Inputs>
Dims check_b2b(const Inputs& in) {
  using Op = B2bCausalConv1d;
  require_axes(in.x, "[B,3D,T]");
  require_axes(in.weights_proj, "[3D,Wp]");
  require_axes(in.weights_mixer, "[D,Wm]");
  const conv::B2bSizes s = conv::b2b_sizes_of(in);
  require_range("weights_proj's width Wp", s.proj_width, Op::kMinWidth, Op::kMaxProjWidth);
  require_range("weights_mixer's width Wm", s.mixer_width, Op::kMinWidth, Op::kMaxMixerWidth);
  require(in.x.shape[1] % 3 == 0, "x has ", in.x.shape[1], " channels, which is not a multiple of 3");
  require_shape(in.weights_proj, "[3D,Wp]", {3 * s.channels, s.proj_width});
  require_shape(in.weights_mixer, "[D,Wm]", {s.channels, s.mixer_width});
  require_shape(in.skip_bias, "[D]", {s.channels});
  for (const Operand* x : {&in.x, &in.weights_proj, &in.weights_mixer, &in.skip_bias}) require_float(*x);
  return {s.batch, s.channels, s.tokens};
}

}  // namespace

B2bCausalConv1d::Outputs<TensorSpec> B2bCausalConv1d::infer(const Inputs<Operand>& in) const {
  return {.y = TensorSpec::contiguous(in.x.dtype, check_b2b(in), in.x.device)};
}

B2bCausalConv1dBackward::Outputs<TensorSpec> B2bCausalConv1dBackward::infer(const Inputs<Operand>& in) const {
  require_shape(in.d_y, "[B,D,T]", check_b2b(in));
  require_same_dtype(in.d_y, in.x);
  if (!output_d_weights) return {.d_x = dense_like(in.x)};
  return {.d_x = dense_like(in.x),
          .d_weights_proj = dense_like(in.weights_proj),
          .d_weights_mixer = dense_like(in.weights_mixer),
          .d_skip_bias = dense_like(in.skip_bias)};
}

}  // namespace verglas
