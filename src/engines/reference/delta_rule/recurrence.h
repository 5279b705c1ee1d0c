// The delta rule of one value head over one sequence, one token at a time.
#pragma once

#include <numeric>
#include <vector>

#include "engines/reference/math.h"
#include "host/elements.h"
#include "ops/delta_rule/sizes.h"

namespace verglas::reference::delta_rule {

using Inputs = DeltaRule::Inputs<TensorView>;
using Vector = std::vector<double>;
/// K rows of V values.
using State = std::vector<Vector>;

inline void add_scaled(Vector& sum, double factor, const Vector& x) {
  for (size_t j = 0; j < sum.size(); ++j) sum[j] += factor * x[j];
}

inline double dot(const Vector& a, const Vector& b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

class Recurrence {
 public:
  Recurrence(const DeltaRule& op, const Inputs& in, int64_t n, int64_t head)
      : op(op),
        in(in),
        sizes(delta::sizes_of(in)),
        sequence(host::sequence_at(in.cu_seqlens, n, sizes.tokens)),
        head(head),
        k_head(head / (sizes.v_heads / sizes.k_heads)),
        readers(sizes.out_heads() / sizes.v_heads) {}

  /// x[slot,head], or zero if x is absent.
  State load_state(const TensorView& x, int64_t slot) const {
    const TensorView from = delta::key_first(x, op);
    State state(sizes.key_size, Vector(sizes.value_size));
    for (int64_t i = 0; from && i < sizes.key_size; ++i) {
      for (int64_t j = 0; j < sizes.value_size; ++j) state[i][j] = host::at(from, slot, head, i, j);
    }
    return state;
  }

  void store_state(const State& state, const TensorView& x, int64_t slot) const {
    const TensorView to = delta::key_first(x, op);
    for (int64_t i = 0; to && i < sizes.key_size; ++i) {
      for (int64_t j = 0; j < to.shape[3]; ++j) host::put(to, state[i][j], slot, head, i, j);
    }
  }

  void decay(State& state, int64_t token) const {
    const Vector g = gate_input(token);
    for (int64_t i = 0; i < sizes.key_size; ++i) {
      const double factor = std::exp(log_decay(g[i]));
      for (double& s : state[i]) s *= factor;
    }
  }

  /// Adds k u' to the state and returns u. Without `with_values`, v is zero and the state may have any width.
  Vector update(State& state, int64_t step, bool with_values = true) const {
    const Vector k = normalised(row(in.k, step, k_head, sizes.key_size));
    const Vector b = erase_strength(step), w = write_strength(step), v = row(in.v, step, head, sizes.value_size);
    Vector u(state[0].size());
    for (size_t j = 0; with_values && j < u.size(); ++j) u[j] = w[j] * v[j];
    for (int64_t i = 0; i < sizes.key_size; ++i) add_scaled(u, -b[i] * k[i], state[i]);
    for (int64_t i = 0; i < sizes.key_size; ++i) add_scaled(state[i], k[i], u);
    return u;
  }

  /// The decay and the updates of a token.
  void advance(State& state, int64_t token, bool with_values = true) const {
    decay(state, token);
    for (int64_t i = 0; i < op.num_householder; ++i) update(state, token * op.num_householder + i, with_values);
  }

  int64_t q_head(int64_t out_head) const { return out_head / (sizes.out_heads() / sizes.q_heads); }

  Vector read(const State& state, int64_t token, int64_t out_head) const {
    const Vector q = normalised(row(in.q, token, q_head(out_head), sizes.key_size));
    Vector o(sizes.value_size);
    for (int64_t i = 0; i < sizes.key_size; ++i) add_scaled(o, delta::scale_of(op, sizes) * q[i], state[i]);
    return o;
  }

  /// A scalar gate is repeated.
  Vector row(const TensorView& x, int64_t token, int64_t x_head, int64_t size) const {
    Vector values(size, host::at(x, sequence.batch, token, x_head));
    for (int64_t i = 1; x.rank() == 4 && i < size; ++i) values[i] = host::at(x, sequence.batch, token, x_head, i);
    return values;
  }

  double norm(const Vector& x) const {
    return op.use_qk_l2norm_in_kernel ? std::sqrt(dot(x, x) + delta::kNormEpsilon) : 1;
  }

  Vector normalised(Vector x) const {
    const double length = norm(x);
    for (double& value : x) value /= length;
    return x;
  }

  /// The largest b and w that the sigmoid gives.
  double most_b() const { return op.allow_neg_eigval ? 2 : 1; }
  double most_w() const { return in.w ? 1 : most_b(); }
  Vector erase_strength(int64_t step) const { return strength(in.b ? in.b : in.beta, step, sizes.key_size, most_b()); }
  Vector write_strength(int64_t step) const {
    return strength(in.w ? in.w : in.beta, step, sizes.value_size, most_w());
  }

  /// g + dt_bias.
  Vector gate_input(int64_t token) const {
    Vector g = row(in.g, token, head, sizes.key_size);
    const TensorView bias = delta::by_channel(in.dt_bias, sizes);
    for (int64_t i = 0; bias && i < sizes.key_size; ++i) g[i] += host::at(bias, head, i);
    return g;
  }

  double rate() const { return std::exp(in.A_log ? host::at(in.A_log, head) : 0); }

  double log_decay(double input) const {
    if (!op.use_gate_in_kernel) return input;
    return op.lower_bound ? *op.lower_bound * sigmoid(rate() * input) : -rate() * softplus(input);
  }

  const DeltaRule& op;
  const Inputs& in;
  const delta::Sizes sizes;
  const host::Sequence sequence;
  const int64_t head, k_head;
  /// How many heads of o this head's state gives.
  const int64_t readers;

 private:
  Vector strength(const TensorView& x, int64_t step, int64_t size, double most) const {
    Vector values = row(x, step, head, size);
    if (op.use_beta_sigmoid_in_kernel) {
      for (double& value : values) value = most * sigmoid(value);
    }
    return values;
  }
};

void backward(const DeltaRule& op, const DeltaRuleBackward::Inputs<TensorView>& in,
              const DeltaRuleBackward::Outputs<TensorView>& out);

}  // namespace verglas::reference::delta_rule
