// The delta rule, one token at a time.
#include <numeric>

#include "engines/reference/engine.h"
#include "engines/reference/math.h"
#include "host/elements.h"
#include "ops/delta_rule/sizes.h"

namespace verglas::reference {
namespace {

using Inputs = DeltaRule::Inputs<TensorView>;
using Outputs = DeltaRule::Outputs<TensorView>;
using Vector = std::vector<double>;

// The recurrence of one value head over one sequence.
class Recurrence {
 public:
  Recurrence(const DeltaRule& op, const Inputs& in, int64_t batch, int64_t head)
      : op_(op),
        in_(in),
        sizes_(delta::sizes_of(in)),
        batch_(batch),
        head_(head),
        state_(sizes_.key_size, Vector(sizes_.value_size)) {}

  std::vector<Vector>& state() { return state_; }

  void decay(int64_t token) {
    const Vector g = row(in_.g, token, head_, sizes_.key_size);
    for (int64_t i = 0; i < sizes_.key_size; ++i) {
      const double factor = std::exp(log_decay(g[i], i));
      for (double& s : state_[i]) s *= factor;
    }
  }

  void update(int64_t step) {
    const Vector k = normalised(row(in_.k, step, head_ / (sizes_.v_heads / sizes_.k_heads), sizes_.key_size));
    const Vector b = strength(in_.b ? in_.b : in_.beta, step, sizes_.key_size, op_.allow_neg_eigval);
    const Vector w = strength(in_.w ? in_.w : in_.beta, step, sizes_.value_size, op_.allow_neg_eigval && !in_.w);
    Vector u = row(in_.v, step, head_, sizes_.value_size);
    for (int64_t j = 0; j < sizes_.value_size; ++j) u[j] *= w[j];
    for (int64_t i = 0; i < sizes_.key_size; ++i) add_scaled(u, -b[i] * k[i], state_[i]);
    for (int64_t i = 0; i < sizes_.key_size; ++i) add_scaled(state_[i], k[i], u);
  }

  Vector read(int64_t token, int64_t q_head) const {
    const Vector q = normalised(row(in_.q, token, q_head, sizes_.key_size));
    Vector o(sizes_.value_size);
    for (int64_t i = 0; i < sizes_.key_size; ++i) add_scaled(o, delta::scale_of(op_, sizes_) * q[i], state_[i]);
    return o;
  }

 private:
  static void add_scaled(Vector& sum, double factor, const Vector& x) {
    for (size_t j = 0; j < sum.size(); ++j) sum[j] += factor * x[j];
  }

  // A scalar gate is repeated.
  Vector row(const TensorView& x, int64_t token, int64_t head, int64_t size) const {
    Vector values(size, host::at(x, batch_, token, head));
    for (int64_t i = 1; x.rank() == 4 && i < size; ++i) values[i] = host::at(x, batch_, token, head, i);
    return values;
  }

  Vector normalised(Vector x) const {
    if (!op_.use_qk_l2norm_in_kernel) return x;
    const double norm = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), delta::kNormEpsilon));
    for (double& value : x) value /= norm;
    return x;
  }

  Vector strength(const TensorView& x, int64_t step, int64_t size, bool doubled) const {
    Vector values = row(x, step, head_, size);
    if (op_.use_beta_sigmoid_in_kernel) {
      for (double& value : values) value = (doubled ? 2 : 1) * sigmoid(value);
    }
    return values;
  }

  double log_decay(double input, int64_t channel) const {
    if (!op_.use_gate_in_kernel) return input;
    const double rate = std::exp(in_.A_log ? host::at(in_.A_log, head_) : 0);
    if (in_.dt_bias) {
      const int64_t flat = in_.dt_bias.elements() == sizes_.v_heads ? head_ : head_ * sizes_.key_size + channel;
      input += host::load(in_.dt_bias, host::offset_of_flat(in_.dt_bias, flat));
    }
    return op_.lower_bound ? *op_.lower_bound * sigmoid(rate * input) : -rate * softplus(input);
  }

  const DeltaRule& op_;
  const Inputs& in_;
  delta::Sizes sizes_;
  int64_t batch_, head_;
  std::vector<Vector> state_;
};

void run_head(const DeltaRule& op, const Inputs& in, const Outputs& out, int64_t n, int64_t head) {
  const delta::Sizes s = delta::sizes_of(in);
  const host::Sequence sequence = host::sequence_at(in.cu_seqlens, n, s.tokens);
  const TensorView initial = delta::key_first(in.initial_state, op);
  const TensorView final = delta::key_first(out.final_state, op);
  const int64_t readers = s.out_heads() / s.v_heads;

  Recurrence recurrence(op, in, sequence.batch, head);
  for (int64_t i = 0; initial && i < s.key_size; ++i) {
    for (int64_t j = 0; j < s.value_size; ++j) recurrence.state()[i][j] = host::at(initial, n, head, i, j);
  }
  for (int64_t t = sequence.begin; t < sequence.end; ++t) {
    recurrence.decay(t);
    for (int64_t step = 0; step < op.num_householder; ++step) recurrence.update(t * op.num_householder + step);
    for (int64_t out_head = head * readers; out_head < (head + 1) * readers; ++out_head) {
      const Vector o = recurrence.read(t, out_head / (s.out_heads() / s.q_heads));
      for (int64_t j = 0; j < s.value_size; ++j) host::put(out.o, o[j], sequence.batch, t, out_head, j);
    }
  }
  for (int64_t i = 0; final && i < s.key_size; ++i) {
    for (int64_t j = 0; j < s.value_size; ++j) host::put(final, recurrence.state()[i][j], n, head, i, j);
  }
}

void forward(const DeltaRule& op, const Inputs& in, const Outputs& out) {
  const delta::Sizes s = delta::sizes_of(in);
  host::fill(out.o, 0);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int64_t n = 0; n < s.sequences; ++n) {
    for (int64_t head = 0; head < s.v_heads; ++head) run_head(op, in, out, n, head);
  }
}

}  // namespace

void add_delta_rule(std::vector<Kernel>& kernels) { kernels.push_back(kernel_of<DeltaRule>(forward)); }

}  // namespace verglas::reference
