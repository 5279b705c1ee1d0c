#include "delta_rule/samples.h"

#include "ops/delta_rule/sizes.h"

namespace verglas::test {

Sample::Sample(Flavour flavour, const Shape& s, uint64_t seed) : random(seed) {
  const auto [variant, dtype] = flavour;
  const int64_t n = variant == kGdp ? s.num_householder : 1;
  op = {.variant = variant, .output_final_state = s.with_states, .use_qk_l2norm_in_kernel = true, .num_householder = n};
  const auto strength = [&](const Dims& shape) {
    return random.normal(dtype, shape).map([](double x) { return 1 / (1 + std::exp(-x)); });
  };
  const Dims per_key{s.batch, s.tokens, s.v_heads, s.key_size};
  in.q = random.normal(dtype, {s.batch, s.tokens, s.q_heads, s.key_size});
  in.k = random.normal(dtype, {s.batch, n * s.tokens, s.k_heads, s.key_size});
  in.v = random.normal(dtype, {s.batch, n * s.tokens, s.v_heads, s.value_size});
  in.g = random.normal(DType::float32, delta::has_vector_gate(variant) ? per_key : Dims{s.batch, s.tokens, s.v_heads})
             .map([](double x) { return -0.05 * std::log1p(std::exp(x)); });
  if (variant == kGdn2) {
    in.b = strength(per_key);
    in.w = strength(in.v.shape);
  } else {
    in.beta = strength({s.batch, n * s.tokens, s.v_heads});
  }
  if (!s.offsets.empty()) in.cu_seqlens = Array::of(DType::int32, s.offsets);
  d_o = random.normal(dtype, {s.batch, s.tokens, std::max(s.q_heads, s.v_heads), s.value_size});
  if (s.with_states) {
    for (Array* x : by_sequence()) *x = random.normal(DType::float32, delta::state_shape(op, delta::sizes_of(in)), 0.1);
  }
}

std::vector<Array*> Sample::all() {
  std::vector<Array*> operands = by_token();
  operands.insert(operands.end(), {&in.initial_state, &d_final_state, &in.cu_seqlens, &in.A_log, &in.dt_bias});
  std::erase_if(operands, [](const Array* x) { return !*x; });
  return operands;
}

void Sample::use_raw_gates() {
  op.use_gate_in_kernel = op.use_beta_sigmoid_in_kernel = true;
  for (Array* x : {&in.g, &in.beta, &in.b, &in.w}) {
    if (*x) *x = random.normal(in.q.dtype, x->shape);
  }
  const int64_t heads = in.v.shape[2];
  in.A_log = random.uniform(DType::float32, {heads}, 0, 1);
  in.dt_bias = random.uniform(DType::float32, in.g.rank() == 4 ? Dims{heads, in.g.shape[3]} : Dims{heads}, -4, -3);
}

void Sample::correlate_keys(double common, double own) {
  const std::vector<double> shared = random.normal(DType::float32, {in.k.shape[2], in.k.shape[3]}, common).values();
  const std::vector<double> noise = in.k.values();
  in.k = Array::generate(in.k.dtype, in.k.shape, [&](int64_t i) { return shared[i % shared.size()] + own * noise[i]; });
}

Sample Sample::sequence(int64_t n) const {
  Sample one = *this;
  const auto [batch, begin, end] = host::sequence_at(in.cu_seqlens, n, in.q.shape[1]);
  one.in.cu_seqlens = {};
  for (Array* x : one.by_token()) *x = token_slice(*x, begin, end, in.q.shape[1]);
  for (Array* x : one.by_sequence()) {
    if (*x) *x = x->slice(0, n, n + 1);
  }
  return one;
}

std::ostream& operator<<(std::ostream& out, const Sample& sample) {
  return out << sample.op.label() << " in " << sample.in.q.dtype << ", q " << sample.in.q.shape << ", v "
             << sample.in.v.shape;
}

Array token_slice(const Array& x, int64_t begin, int64_t end, int64_t tokens) {
  return x && tokens > 0 ? x.slice(1, begin * x.shape[1] / tokens, end * x.shape[1] / tokens) : x;
}

}  // namespace verglas::test
