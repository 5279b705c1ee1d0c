// The backward pass: the chain rule through each read, update and decay, from the last token to the first.
#include "engines/reference/delta_rule/recurrence.h"

namespace verglas::reference::delta_rule {
namespace {

// The state is kept at every this many tokens, and those between are rebuilt, so that long sequences fit in memory.
constexpr int64_t kSpan = 64;

// A gradient, summed in float64. Indices past its rank are ignored, which sums over the channels of a scalar.
class Sum {
 public:
  explicit Sum(const TensorView& target)
      : target_(target),
        values_(target ? target.elements() : 0),
        dense_(values_.data(), target ? TensorSpec::contiguous(DType::float64, target.shape) : TensorSpec{}) {}

  const TensorView& dense() const { return dense_; }

  void add(double value, int64_t batch, int64_t token, int64_t head, int64_t channel) {
    if (target_) values_[host::offset_of(dense_, batch, token, head, dense_.rank() == 4 ? channel : 0)] += value;
  }

  void store() const {
    for (int64_t i = 0; i < std::ssize(values_); ++i)
      host::store(target_, host::offset_of_flat(target_, i), values_[i]);
  }

 private:
  TensorView target_;
  Vector values_;
  TensorView dense_;
};

struct Sums {
  Sum q, k, v, g, beta, b, w, A_log, dt_bias;
};

// Carries D, the gradient of the state, backward.
class Adjoint {
 public:
  Adjoint(const Recurrence& recurrence, const TensorView& d_o, Sums& sums, State d_state)
      : r_(recurrence), d_o_(d_o), sums_(sums), d_state_(std::move(d_state)) {}

  const State& d_state() const { return d_state_; }

  // `state` is the one before the token.
  void undo_token(State state, int64_t token) {
    const int64_t n = r_.op.num_householder;
    r_.decay(state, token);
    std::vector<State> before;
    std::vector<Vector> u;
    for (int64_t i = 0; i < n; ++i) {
      before.push_back(state);
      u.push_back(r_.update(state, token * n + i));
    }
    for (int64_t reader = 0; reader < r_.readers; ++reader) undo_read(state, token, r_.head * r_.readers + reader);
    for (int64_t i = n - 1; i >= 0; --i) undo_update(before[i], u[i], token * n + i);
    undo_decay(before[0], token);
  }

 private:
  void undo_read(const State& state, int64_t token, int64_t out_head) {
    const int64_t size = r_.sizes.key_size;
    const double scale = delta::scale_of(r_.op, r_.sizes);
    const Vector input = r_.row(r_.in.q, token, r_.q_head(out_head), size), q = r_.normalised(input);
    const Vector d_o = r_.row(d_o_, token, out_head, r_.sizes.value_size);
    Vector d_q(size);
    for (int64_t i = 0; i < size; ++i) {
      d_q[i] = scale * dot(state[i], d_o);
      add_scaled(d_state_[i], scale * q[i], d_o);
    }
    undo_norm(sums_.q, d_q, input, token, r_.q_head(out_head));
  }

  void undo_update(const State& state, const Vector& u, int64_t step) {
    const int64_t size = r_.sizes.key_size;
    const Vector input = r_.row(r_.in.k, step, r_.k_head, size), k = r_.normalised(input);
    const Vector b = r_.erase_strength(step), w = r_.write_strength(step);
    const Vector v = r_.row(r_.in.v, step, r_.head, r_.sizes.value_size);
    Vector d_u(u.size()), d_k(size);
    for (int64_t i = 0; i < size; ++i) add_scaled(d_u, k[i], d_state_[i]);
    for (int64_t i = 0; i < size; ++i) {
      const double d_e = -dot(state[i], d_u);
      d_k[i] = dot(d_state_[i], u) + b[i] * d_e;
      add(r_.in.b ? sums_.b : sums_.beta, k[i] * d_e * slope(b[i], r_.most_b()), step, i);
      add_scaled(d_state_[i], -b[i] * k[i], d_u);
    }
    for (int64_t j = 0; j < r_.sizes.value_size; ++j) {
      add(sums_.v, w[j] * d_u[j], step, j);
      add(r_.in.w ? sums_.w : sums_.beta, v[j] * d_u[j] * slope(w[j], r_.most_w()), step, j);
    }
    undo_norm(sums_.k, d_k, input, step, r_.k_head);
  }

  // `state` is the decayed one.
  void undo_decay(const State& state, int64_t token) {
    const Vector input = r_.gate_input(token);
    for (int64_t i = 0; i < r_.sizes.key_size; ++i) {
      const double g = r_.log_decay(input[i]), d_g = dot(state[i], d_state_[i]), factor = std::exp(g);
      for (double& d : d_state_[i]) d *= factor;
      if (!r_.op.use_gate_in_kernel) {
        add(sums_.g, d_g, token, i);
      } else if (const auto& bound = r_.op.lower_bound) {
        const double d_input = d_g * r_.rate() * g * (1 - g / *bound);
        add_gate(d_input, d_input == 0 ? 0 : d_input * input[i], token, i);
      } else {
        add_gate(-d_g * r_.rate() * sigmoid(input[i]), d_g == 0 ? 0 : d_g * g, token, i);
      }
    }
  }

  void add_gate(double d_input, double d_a_log, int64_t token, int64_t channel) {
    add(sums_.g, d_input, token, channel);
    for (const auto& [sum, value] : {std::pair(&sums_.dt_bias, d_input), std::pair(&sums_.A_log, d_a_log)}) {
      const TensorView x = delta::by_channel(sum->dense(), r_.sizes);
      if (x) host::put(x, host::at(x, r_.head, channel) + value, r_.head, channel);
    }
  }

  void undo_norm(Sum& sum, Vector gradient, const Vector& input, int64_t row, int64_t head) const {
    const Vector unit = r_.normalised(input);
    const double length = r_.norm(input);
    if (r_.op.use_qk_l2norm_in_kernel) add_scaled(gradient, -dot(gradient, unit), unit);
    for (int64_t i = 0; i < r_.sizes.key_size; ++i) sum.add(gradient[i] / length, r_.sequence.batch, row, head, i);
  }

  // The derivative of b or w by its input.
  double slope(double value, double most) const {
    return r_.op.use_beta_sigmoid_in_kernel ? value * (1 - value / most) : 1;
  }

  void add(Sum& sum, double value, int64_t row, int64_t channel) const {
    sum.add(value, r_.sequence.batch, row, r_.head, channel);
  }

  const Recurrence& r_;
  const TensorView& d_o_;
  Sums& sums_;
  State d_state_;
};

// The states before tokens begin, begin + every, and so on below `end`.
std::vector<State> replay(const Recurrence& r, State state, int64_t begin, int64_t end, int64_t every) {
  std::vector<State> states;
  for (int64_t t = begin; t < end; ++t) {
    if ((t - begin) % every == 0) states.push_back(state);
    r.advance(state, t);
  }
  return states;
}

void undo_sequence(const Recurrence& r, Adjoint& adjoint, State initial) {
  const std::vector<State> kept = replay(r, std::move(initial), r.sequence.begin, r.sequence.end, kSpan);
  for (int64_t span = std::ssize(kept) - 1; span >= 0; --span) {
    const int64_t begin = r.sequence.begin + span * kSpan, end = std::min(begin + kSpan, r.sequence.end);
    std::vector<State> states = replay(r, kept[span], begin, end, 1);
    for (int64_t t = end - 1; t >= begin; --t) adjoint.undo_token(std::move(states[t - begin]), t);
  }
}

}  // namespace

void backward(const DeltaRule& op, const DeltaRuleBackward::Inputs<TensorView>& in,
              const DeltaRuleBackward::Outputs<TensorView>& out) {
  const Inputs shared = delta::shared_inputs(in);
  const delta::Sizes s = delta::sizes_of(in);
  const int64_t group = s.v_heads / s.k_heads;
  Sums sums{Sum(out.d_q), Sum(out.d_k), Sum(out.d_v),     Sum(out.d_g),      Sum(out.d_beta),
            Sum(out.d_b), Sum(out.d_w), Sum(out.d_A_log), Sum(out.d_dt_bias)};
  // Different heads of k add to different elements.
#pragma omp parallel for schedule(dynamic)
  for (int64_t k_head = 0; k_head < s.k_heads; ++k_head) {
    for (int64_t i = 0; i < s.sequences * group; ++i) {
      const int64_t n = i / group;
      const Recurrence r(op, shared, n, k_head * group + i % group);
      Adjoint adjoint(r, in.d_o, sums, r.load_state(in.d_final_state, n));
      undo_sequence(r, adjoint, r.load_state(in.initial_state, n));
      r.store_state(adjoint.d_state(), out.d_initial_state, n);
    }
  }
  for (const Sum* sum :
       {&sums.q, &sums.k, &sums.v, &sums.g, &sums.beta, &sums.b, &sums.w, &sums.A_log, &sums.dt_bias}) {
    sum->store();
  }
}

}  // namespace verglas::reference::delta_rule
