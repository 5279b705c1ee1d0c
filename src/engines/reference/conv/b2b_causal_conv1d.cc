// The back-to-back convolution, one output channel of one row at a time.
#include <functional>
#include <numeric>

#include "engines/reference/conv/taps.h"
#include "engines/reference/engine.h"
#include "ops/conv/sizes.h"

namespace verglas::reference {
namespace {

Signal times(Signal a, const Signal& b) {
  std::ranges::transform(a, b, a.begin(), std::multiplies{});
  return a;
}

// Everything that output channel c of row b passes through. y is p[0] mixed.
struct Intermediates {
  std::array<Signal, 3> x, p;
  Signal u, mixed;

  template <class Inputs>
  Intermediates(const Inputs& in, int64_t b, int64_t c) {
    for (int i = 0; i < 3; ++i) {
      x[i] = row_of(in.x, b, 3 * c + i);
      p[i] = convolve(x[i], row_of(in.weights_proj, 3 * c + i));
    }
    u = times(p[1], p[2]);
    mixed = convolve(u, row_of(in.weights_mixer, c));
    for (size_t t = 0; t < u.size(); ++t) mixed[t] += host::at(in.skip_bias, c) * u[t];
  }
};

void forward(const B2bCausalConv1d& /*op*/, const B2bCausalConv1d::Inputs<TensorView>& in,
             const B2bCausalConv1d::Outputs<TensorView>& out) {
  const conv::B2bSizes s = conv::b2b_sizes_of(in);
  for (int64_t b = 0; b < s.batch; ++b) {
    for (int64_t c = 0; c < s.channels; ++c) {
      const Intermediates intermediates(in, b, c);
      put_row(out.y, times(intermediates.p[0], intermediates.mixed), b, c);
    }
  }
}

void backward(const B2bCausalConv1dBackward& /*op*/, const B2bCausalConv1dBackward::Inputs<TensorView>& in,
              const B2bCausalConv1dBackward::Outputs<TensorView>& out) {
  const conv::B2bSizes s = conv::b2b_sizes_of(in);
  for (int64_t c = 0; c < s.channels; ++c) {
    std::vector<Signal> dproj(3, Signal(s.proj_width));
    Signal dmixer(s.mixer_width);
    double dskip = 0;
    for (int64_t b = 0; b < s.batch; ++b) {
      const auto [x, p, u, mixed] = Intermediates(in, b, c);
      const Signal dy = row_of(in.d_y, b, c);
      const Signal dmixed = times(dy, p[0]);
      Signal du = convolve_backward(u, row_of(in.weights_mixer, c), dmixed, dmixer);
      for (int64_t t = 0; t < s.tokens; ++t) du[t] += host::at(in.skip_bias, c) * dmixed[t];
      dskip = std::inner_product(u.begin(), u.end(), dmixed.begin(), dskip);
      const std::array dp{times(dy, mixed), times(du, p[2]), times(du, p[1])};
      for (int i = 0; i < 3; ++i) {
        put_row(out.d_x, convolve_backward(x[i], row_of(in.weights_proj, 3 * c + i), dp[i], dproj[i]), b, 3 * c + i);
      }
    }
    if (!out.d_weights_proj) continue;
    for (int i = 0; i < 3; ++i) put_row(out.d_weights_proj, dproj[i], 3 * c + i);
    put_row(out.d_weights_mixer, dmixer, c);
    host::put(out.d_skip_bias, dskip, c);
  }
}

}  // namespace

void add_b2b_causal_conv1d(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<B2bCausalConv1d>(forward));
  kernels.push_back(kernel_of<B2bCausalConv1dBackward>(backward));
}

}  // namespace verglas::reference
