// The causal convolution, one channel of one sequence at a time.
#include "engines/reference/conv/taps.h"
#include "engines/reference/engine.h"
#include "engines/reference/math.h"
#include "ops/conv/sequences.h"

namespace verglas::reference {
namespace {

// Channel c of a sequence's tokens, after `history` zeros.
Signal tokens_of(const TensorView& x, const host::Sequence& sequence, int64_t c, int64_t history) {
  Signal values(history);
  for (int64_t t = sequence.begin; t < sequence.end; ++t) values.push_back(host::at(x, sequence.batch, t, c));
  return values;
}

void forward(const CausalConv1d& op, const CausalConv1d::Inputs<TensorView>& in,
             const CausalConv1d::Outputs<TensorView>& out) {
  const conv::Sizes s = conv::sizes_of(op, in);
  const host::Slots slots(serving_of(op, in));
  const DraftTree tree(serving_of(op, in));
  host::fill(out.y, 0);

  const auto run_sequence = [&](const conv::Sequence& sequence) {
    const conv::StateUse state = conv::state_use(slots, in, s, sequence);
    if (state.slot == host::Slots::kPadding) return;
    const bool is_tree = tree.row(sequence.n) >= 0;
    for (int64_t c = 0; c < s.channels; ++c) {
      const auto input = [&](int64_t p) {
        if (p >= 0) return host::at(in.x, sequence.batch, sequence.begin + p, c);
        return state.resumes ? host::at(conv::states_before(in), state.slot, c, state.columns.source(p)) : 0;
      };
      const Signal weight = row_of(in.weight, c);
      for (int64_t t = 0; t < sequence.length(); ++t) {
        double z = in.bias ? host::at(in.bias, c) : 0;
        for (int64_t j = s.width - 1, p = t; j >= 0; --j, p = is_tree ? tree.before(sequence.n, p) : p - 1)
          z += weight[j] * input(p);
        host::put(out.y, op.activation == ConvActivation::silu ? silu(z) : z, sequence.batch, sequence.begin + t, c);
      }
      conv::for_each_stored(op, in, conv::states_after(in, out), sequence, state,
                            [&](int64_t p, const TensorView& states, int64_t slot, int64_t column) {
                              host::put(states, input(p), slot, c, column);
                            });
    }
  };
  conv::for_each_sequence(in, s, run_sequence, [](const host::Sequence&) {});
}

void backward(const CausalConv1dBackward& op, const CausalConv1dBackward::Inputs<TensorView>& in,
              const CausalConv1dBackward::Outputs<TensorView>& out) {
  const conv::Sizes s = conv::sizes_of(op, in);
  const int64_t history = s.state_length;
  host::fill(out.d_x, 0);

  for (int64_t c = 0; c < s.channels; ++c) {
    const Signal weight = row_of(in.weight, c);
    Signal dweight(s.width);
    double dbias = 0;
    const auto run_sequence = [&](const conv::Sequence& sequence) {
      const int64_t given = in.initial_state && sequence.first ? history : 0;
      Signal x = tokens_of(in.x, sequence, c, history);
      for (int64_t j = 0; j < given; ++j) x[j] = host::at(in.initial_state, sequence.n, c, j);

      const Signal sums = convolve(x, weight);
      Signal dz = tokens_of(in.d_y, sequence, c, history);
      for (int64_t i = history; i < std::ssize(dz); ++i) {
        if (op.activation == ConvActivation::silu) dz[i] *= silu_slope(sums[i] + (in.bias ? host::at(in.bias, c) : 0));
        dbias += dz[i];
      }
      Signal dx = convolve_backward(x, weight, dz, dweight);
      for (int64_t j = 0; in.d_final_state && sequence.last && j < history; ++j) {
        dx[sequence.length() + j] += host::at(in.d_final_state, sequence.n, c, j);
      }
      for (int64_t j = 0; j < given; ++j) host::put(out.d_initial_state, dx[j], sequence.n, c, j);
      for (int64_t p = 0; p < sequence.length(); ++p) {
        host::put(out.d_x, dx[history + p], sequence.batch, sequence.begin + p, c);
      }
    };
    conv::for_each_sequence(in, s, run_sequence, [](const host::Sequence&) {});
    if (out.d_weight) put_row(out.d_weight, dweight, c);
    if (out.d_bias) host::put(out.d_bias, dbias, c);
  }
}

}  // namespace

void add_causal_conv1d(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<CausalConv1d>(forward));
  kernels.push_back(kernel_of<CausalConv1dBackward>(backward));
}

}  // namespace verglas::reference
