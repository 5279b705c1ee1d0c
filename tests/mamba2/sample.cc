#include "mamba2/sample.h"

#include <cmath>

namespace verglas::test {
namespace {

Sample in_float32(Sample s) {
  const InputArrays<Mamba2> given = s.in;
  s.in = widened(given);
  // Where a pool is rounded, it is rounded for `reference` too.
  s.in.state_pool = given.state_pool;
  s.d_y = s.d_y.to(DType::float32);
  return s;
}

double bound_of(const std::string& name, const Array& result, DType dtype, const Bounds& bounds) {
  const bool is_parameter = name == "d_A" || name == "d_D" || name == "d_dt_bias";
  const double bound = is_parameter ? bounds.parameters : name.starts_with("d_") ? bounds.gradients : bounds.forward;
  if (dtype == DType::bfloat16 || result.dtype == DType::bfloat16) return bound;
  // A float16 call saves its states in bfloat16.
  const bool reads_saved = name.starts_with("d_") && name != "d_x" && name != "d_initial_state";
  if (dtype == DType::float16 || result.dtype == DType::float16) return bound / (reads_saved ? 2 : 5);
  return bound / 40;
}

}  // namespace

Sample::Sample(const Shape& shape) {
  const auto& [batch, tokens, offsets, heads, head_size, groups, state_size, dtype] = shape;
  in.x = random.normal(dtype, {batch, tokens, heads, head_size});
  in.dt = random.normal(dtype, {batch, tokens, heads});
  in.A = Array::generate(DType::float32, {heads}, [](int64_t head) { return -0.02 * std::pow(6.0, head % 4); });
  in.B = random.normal(dtype, {batch, tokens, groups, state_size});
  in.C = random.normal(dtype, in.B.shape);
  in.D = random.normal(DType::float32, {heads});
  in.dt_bias = random.uniform(DType::float32, {heads}, -3, -1);
  if (!offsets.empty()) in.cu_seqlens = Array::of(DType::int32, offsets);
  in.initial_state = random.normal(DType::float32, sizes().state_shape());
  d_y = random.normal(dtype, in.x.shape);
  d_final_state = random.normal(DType::float32, in.initial_state.shape);
}

InputArrays<Mamba2Backward> Sample::backward_inputs() const {
  return {in.x,          in.dt,      in.A, in.B, in.C,         in.D, in.z, in.dt_bias, in.initial_state,
          in.cu_seqlens, in.seq_idx, {},   d_y,  d_final_state};
}

Sample Sample::sequence(int64_t n) const {
  Sample alone = *this;
  const host::Sequence tokens = host::sequence_at(in.cu_seqlens, n, in.x.shape[1]);
  for (Array* x : {&alone.in.x, &alone.in.dt, &alone.in.B, &alone.in.C, &alone.in.z, &alone.d_y}) {
    if (*x) *x = x->slice(1, tokens.begin, tokens.end);
  }
  for (Array* x : {&alone.in.initial_state, &alone.d_final_state}) *x = x->slice(0, n, n + 1);
  alone.in.cu_seqlens = {};
  return alone;
}

void Sample::use_pool(int64_t slots, DType dtype) {
  Dims shape = std::exchange(in.initial_state, {}).shape;
  shape[0] = slots;
  in.state_pool = random.normal(dtype, shape);
  op.output_final_state = false;
}

Arrays forward(const Target& target, const Sample& s) {
  InputArrays<Mamba2> in = s.in;
  for (Array* x : {&in.state_pool, &in.checkpoints}) *x = x->with_strides(x->strides);
  Arrays results = execute(target, s.op, in)->run();
  if (in.state_pool) results["state_pool"] = in.state_pool;
  if (in.checkpoints) results["checkpoints"] = in.checkpoints;
  return results;
}

Arrays backward(const Target& target, const Sample& s, bool saves) {
  InputArrays<Mamba2Backward> in = s.backward_inputs();
  Mamba2 op = s.op;
  op.output_saved = saves;
  if (saves) in.saved_states = run(target, op, s.in).saved_states;
  return execute(target, Mamba2Backward{op}, in)->run();
}

void expect_near(const Sample& s, const Arrays& actual, const Arrays& expected, const Bounds& bounds) {
  for (const auto& [name, wanted] : expected) {
    const Array& got = actual.at(name);
    EXPECT_LE(relative_error(got, wanted), bound_of(name, got, s.in.x.dtype, bounds))
        << name << ", with x " << static_cast<const TensorSpec&>(s.in.x) << " and B " << s.in.B.shape;
  }
}

void expect_right_forward(const Target& target, const Sample& s, const Bounds& bounds) {
  expect_near(s, forward(target, s), forward(reference(), in_float32(s)), bounds);
}

void expect_right(const Target& target, const Sample& s, const Bounds& bounds) {
  expect_right_forward(target, s, bounds);
  const Arrays gradients = backward(target, s, false);
  expect_near(s, gradients, backward(reference(), in_float32(s), false), bounds);
  if (target.device.type == DeviceType::cuda) expect_same_bits(backward(target, s, true), gradients);
}

Arrays part_of(const Arrays& results, const Sample& s, int64_t n) {
  const host::Sequence tokens = host::sequence_at(s.in.cu_seqlens, n, s.in.x.shape[1]);
  Arrays parts;
  for (const auto& [name, x] : results) {
    if (x.rank() < 3) continue;
    parts[name] = (name.ends_with("state") ? x.slice(0, n, n + 1) : x.slice(1, tokens.begin, tokens.end)).to(x.dtype);
  }
  return parts;
}

void expect_same_bits(const Arrays& actual, const Arrays& expected) {
  for (const auto& [name, wanted] : expected) EXPECT_TRUE(same_bits(actual.at(name), wanted)) << name;
}

}  // namespace verglas::test
