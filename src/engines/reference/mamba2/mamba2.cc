// Mamba-2, one token at a time.
#include "engines/reference/engine.h"
#include "engines/reference/math.h"
#include "ops/mamba2/sizes.h"
#include "ops/mamba2/step.h"
#include "ops/places.h"

namespace verglas::reference {
namespace {

using Inputs = Mamba2::Inputs<TensorView>;
using Vector = std::vector<double>;
/// P rows of N values.
using State = std::vector<Vector>;

struct Step {
  /// d, and its derivative by dt.
  double size, slope = 1;
  /// A d.
  double log_decay;
  /// Whether `seq_idx` changes here.
  bool starts_anew;

  Step(const Mamba2& op, const Inputs& in, int64_t batch, int64_t token, int64_t head)
      : size(host::at(in.dt, batch, token, head) + (in.dt_bias ? host::at(in.dt_bias, head) : 0)),
        starts_anew(mamba::starts_anew(in.seq_idx, batch, token)) {
    if (op.dt_softplus) {
      slope = 1 / (1 + std::exp(-size));
      size = std::max(size, 0.0) + std::log1p(std::exp(-std::abs(size)));
    }
    if (op.dt_min && size < *op.dt_min) size = *op.dt_min, slope = 0;
    if (op.dt_max && size > *op.dt_max) size = *op.dt_max, slope = 0;
    log_decay = mamba::rate_of(op, in.A, head) * size;
  }
};

// One head of one sequence.
struct Recurrence {
  Recurrence(const Mamba2& op, const Inputs& in, int64_t n, int64_t head)
      : op(op),
        in(in),
        sizes(mamba::sizes_of(in)),
        sequence(host::sequence_at(in.cu_seqlens, n, sizes.tokens)),
        n(n),
        head(head),
        group(head / sizes.heads_per_group()) {}

  // Calls `visit(p, j)` for each element of a state.
  template <class Visit>
  void each(Visit visit) const {
    for (int64_t p = 0; p < sizes.head_size; ++p) {
      for (int64_t j = 0; j < sizes.state_size; ++j) visit(p, j);
    }
  }

  // Zero if x is absent.
  State load(const TensorView& x, int64_t slot) const {
    State state(sizes.head_size, Vector(sizes.state_size));
    if (x) each([&](int64_t p, int64_t j) { state[p][j] = host::at(x, slot, head, p, j); });
    return state;
  }
  void store(const State& state, const TensorView& x, int64_t slot) const {
    if (x) each([&](int64_t p, int64_t j) { host::put(x, state[p][j], slot, head, p, j); });
  }

  Vector row(const TensorView& x, int64_t token, int64_t head_or_group) const {
    Vector values(x.shape[3]);
    for (int64_t i = 0; i < x.shape[3]; ++i) values[i] = host::at(x, sequence.batch, token, head_or_group, i);
    return values;
  }

  Step step(int64_t token) const { return {op, in, sequence.batch, token, head}; }
  double skip(int64_t p) const { return in.D ? host::at(mamba::by_channel(in.D, sizes), head, p) : 0; }
  double gate(int64_t token, int64_t p) const {
    return in.z ? silu(host::at(in.z, sequence.batch, token, head, p)) : 1;
  }

  void advance(State& state, int64_t token) const {
    const Step s = step(token);
    const double decay = std::exp(s.log_decay);
    const Vector x = row(in.x, token, head), b = row(in.B, token, group);
    each([&](int64_t p, int64_t j) { state[p][j] = (s.starts_anew ? 0 : decay * state[p][j]) + s.size * x[p] * b[j]; });
  }

  // y before the gate.
  Vector read(const State& state, int64_t token) const {
    const Vector c = row(in.C, token, group);
    Vector y = row(in.x, token, head);
    for (int64_t p = 0; p < sizes.head_size; ++p) y[p] *= skip(p);
    each([&](int64_t p, int64_t j) { y[p] += state[p][j] * c[j]; });
    return y;
  }

  const Mamba2& op;
  const Inputs& in;
  const mamba::Sizes sizes;
  const host::Sequence sequence;
  const int64_t n, head, group;
};

template <class Body>
void for_each_head(const Mamba2& op, const Inputs& in, Body body) {
  const mamba::Sizes s = mamba::sizes_of(in);
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int64_t n = 0; n < s.sequences; ++n) {
    for (int64_t head = 0; head < s.heads; ++head) body(Recurrence(op, in, n, head));
  }
}

void forward(const Mamba2& op, const Inputs& in, const Mamba2::Outputs<TensorView>& out) {
  host::fill(out.y, 0);
  for_each_head(op, in, [&](const Recurrence& r) {
    const Places places(op, in, r.sizes.tokens, out.final_state, r.n);
    if (places.is_padding()) return;
    State state;
    const auto load_before = [&](int64_t token) {
      if (const auto place = places.before(token)) state = r.load(place->states, place->slot);
    };
    const auto store = [&](const Places::Place& place) { r.store(state, place.states, place.slot); };
    load_before(0);
    for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) {
      if (t > r.sequence.begin) load_before(t - r.sequence.begin);
      r.advance(state, t);
      const Vector y = r.read(state, t);
      for (int64_t p = 0; p < r.sizes.head_size; ++p)
        host::put(out.y, y[p] * r.gate(t, p), r.sequence.batch, t, r.head, p);
      store(places.after(t + 1 - r.sequence.begin));
    }
    store(places.final());
  });
}

// A gradient to which several heads or tokens add, in float64.
class Sum {
 public:
  explicit Sum(const TensorView& target) : target_(target), values_(target ? target.elements() : 0) {}

  // `flat` counts in row-major order.
  void add(int64_t flat, double term) {
    if (target_) values_[flat] += term;
  }
  void store() const {
    for (int64_t i = 0; i < std::ssize(values_); ++i)
      host::store(target_, host::offset_of_flat(target_, i), values_[i]);
  }

 private:
  const TensorView& target_;
  Vector values_;
};

struct Gradients {
  const TensorView& d_y;
  const Mamba2Backward::Outputs<TensorView>& out;
  Sum A{out.d_A}, B{out.d_B}, C{out.d_C}, D{out.d_D}, dt_bias{out.d_dt_bias};
};

// Takes E, the gradient of the state after a token, to that of the state before it.
void differentiate(const Recurrence& r, int64_t t, const State& before, const State& after, State& e, Gradients& to) {
  const auto& [batch, begin, end] = r.sequence;
  const mamba::Sizes& s = r.sizes;
  const Vector x = r.row(r.in.x, t, r.head), b = r.row(r.in.B, t, r.group), c = r.row(r.in.C, t, r.group);
  const Vector y = r.read(after, t);
  Vector dy = r.row(to.d_y, t, r.head), dx(s.head_size);
  for (int64_t p = 0; p < s.head_size; ++p) {
    if (r.in.z)
      host::put(to.out.d_z, dy[p] * y[p] * silu_slope(host::at(r.in.z, batch, t, r.head, p)), batch, t, r.head, p);
    dy[p] *= r.gate(t, p);
    dx[p] = r.skip(p) * dy[p];
    to.D.add(r.in.D.rank() == 2 ? r.head * s.head_size + p : r.head, dy[p] * x[p]);
  }
  const Step step = r.step(t);
  const double decay = std::exp(step.log_decay);
  const int64_t row = ((batch * s.tokens + t) * s.groups + r.group) * s.state_size;
  double d_size = 0, d_log_decay = 0;
  r.each([&](int64_t p, int64_t j) {
    e[p][j] += dy[p] * c[j];
    to.C.add(row + j, dy[p] * after[p][j]);
    to.B.add(row + j, step.size * x[p] * e[p][j]);
    dx[p] += step.size * b[j] * e[p][j];
    d_size += x[p] * b[j] * e[p][j];
    e[p][j] = step.starts_anew ? 0 : decay * e[p][j];
    d_log_decay += before[p][j] * e[p][j];
  });
  for (int64_t p = 0; p < s.head_size; ++p) host::put(to.out.d_x, dx[p], batch, t, r.head, p);
  if (decay != 0 && !step.starts_anew) {  // Otherwise A may be infinite.
    const double rate = mamba::rate_of(r.op, r.in.A, r.head);
    d_size += rate * d_log_decay;
    to.A.add(r.head, step.size * d_log_decay * (r.op.A_is_log ? rate : 1));
  }
  host::put(to.out.d_dt, d_size * step.slope, batch, t, r.head);
  to.dt_bias.add(r.head, d_size * step.slope);
}

void backward(const Mamba2& op, const Mamba2Backward::Inputs<TensorView>& in,
              const Mamba2Backward::Outputs<TensorView>& out) {
  const Inputs inputs = mamba::forward_inputs(in);
  const mamba::Sizes s = mamba::sizes_of(inputs);
  for (const TensorView& x : {out.d_x, out.d_dt, out.d_z}) {
    if (x) host::fill(x, 0);
  }
  Gradients to{in.d_y, out};
  for (int64_t task = 0; task < s.sequences * s.heads; ++task) {
    const Recurrence r(op, inputs, task / s.heads, task % s.heads);
    std::vector<State> states{r.load(in.initial_state, r.n)};
    for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) r.advance(states.emplace_back(State(states.back())), t);
    State e = r.load(in.d_final_state, r.n);
    for (int64_t i = r.sequence.end - r.sequence.begin - 1; i >= 0; --i)
      differentiate(r, r.sequence.begin + i, states[i], states[i + 1], e, to);
    r.store(e, out.d_initial_state, r.n);
  }
  for (const Sum* sum : {&to.A, &to.B, &to.C, &to.D, &to.dt_bias}) sum->store();
}

void store_log_decay(const Recurrence& r, const TensorView& log_decay) {
  double sum = 0;
  for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) sum += r.step(t).log_decay;
  host::put(log_decay, sum, r.n, r.head);
}

void summary(const Mamba2& op, const Mamba2Summary::Inputs<TensorView>& in,
             const Mamba2Summary::Outputs<TensorView>& out) {
  for_each_head(op, mamba::forward_inputs(in), [&](const Recurrence& r) {
    State state = r.load({}, r.n);
    for (int64_t t = r.sequence.begin; t < r.sequence.end; ++t) r.advance(state, t);
    r.store(state, out.state, r.n);
    store_log_decay(r, out.log_decay);
  });
}

void summary_backward(const Mamba2& op, const Mamba2SummaryBackward::Inputs<TensorView>& in,
                      const Mamba2SummaryBackward::Outputs<TensorView>& out) {
  for_each_head(op, mamba::forward_inputs(in), [&](const Recurrence& r) {
    State e = r.load({}, r.n);
    for (int64_t t = r.sequence.end - 1; t >= r.sequence.begin; --t) {
      const double decay = std::exp(r.step(t).log_decay);
      const Vector c = r.row(in.C, t, r.group);
      Vector dy = r.row(in.d_y, t, r.head);
      for (int64_t p = 0; p < r.sizes.head_size; ++p) dy[p] *= r.gate(t, p);
      r.each([&](int64_t p, int64_t j) { e[p][j] = decay * (e[p][j] + dy[p] * c[j]); });
    }
    r.store(e, out.d_state, r.n);
    store_log_decay(r, out.log_decay);
  });
}

}  // namespace

void add_mamba2(std::vector<Kernel>& kernels) {
  kernels.push_back(kernel_of<Mamba2>(forward));
  kernels.push_back(kernel_of<Mamba2Backward>(backward));
  kernels.push_back(kernel_of<Mamba2Summary>(summary));
  kernels.push_back(kernel_of<Mamba2SummaryBackward>(summary_backward));
}

}  // namespace verglas::reference
