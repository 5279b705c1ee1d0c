// Bad input is refused with the op, the operand, the rule and the value. A run that throws must write nothing.
#include <gmock/gmock.h>

#include "delta_rule/passes.h"

namespace verglas::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Sample small(DeltaVariant variant = kGdn) {
  return {{variant}, {.tokens = 5, .k_heads = 4, .v_heads = 4, .key_size = 8, .value_size = 6}};
}

Array zeros(const Dims& shape, DType dtype = DType::bfloat16) { return Array::full(dtype, shape, 0); }

template <class Error = InvalidArgument>
void expect_refusal(Sample s, const std::function<void(Sample&)>& spoil, const std::string& message) {
  spoil(s);
  const Target cpu = all_targets().front();
  EXPECT_THAT([&] { execute(cpu, Pass::forward, s); },
              ThrowsMessage<Error>(HasSubstr(concat(s.op.label(), ": ", message))));
  EXPECT_THAT([&] { execute(cpu, Pass::backward, s); },
              ThrowsMessage<Error>(HasSubstr(concat(s.op.label(), "_backward: ", message))));
}

TEST(DeltaRuleErrors, Shapes) {
  expect_refusal(
      small(), [](Sample& s) { s.in.v = zeros({1, 5, 6, 6}); }, "v has 6 heads, which is not a multiple of k's 4");
  expect_refusal(small(), [](Sample& s) { s.in.q = zeros({1, 5, 6, 8}); }, "q has 6 heads, which is neither k's 4 nor");
  expect_refusal(
      small(), [](Sample& s) { s.in.q = zeros({5, 4, 8}); }, "q has shape [5, 4, 8], but it must be [B,T,H,K]");
  expect_refusal(small(), [](Sample& s) { s.in.k = zeros({1, 4, 4, 8}); }, "k has shape [1, 4, 4, 8], but");
  expect_refusal(small(), [](Sample& s) { s.in.beta = {}; }, "beta is missing");
  expect_refusal(small(), [](Sample& s) { s.in.w = s.in.v; }, "w must not be given");
  expect_refusal(
      small(kKda), [](Sample& s) { s.in.g = s.in.beta; }, "g has shape [1, 5, 4], but it must be [B,T,HV,K]");
  expect_refusal(
      small(kGdn2), [](Sample& s) { s.in.w = s.in.b; }, "w has shape [1, 5, 4, 8], but it must be [B,T,HV,V]");
  expect_refusal(
      small(kGdp), [](Sample& s) { s.op.num_householder = 3; }, "k has shape [1, 10, 4, 8], but it must be [B,nT,H,K]");
  expect_refusal(
      small(), [](Sample& s) { s.op.state_v_first = true; },
      "initial_state has shape [1, 4, 8, 6], but it must be [N,HV,V,K]");
  expect_refusal(
      {{}, {.batch = 2, .tokens = 1}}, [](Sample& s) { s.in.cu_seqlens = zeros({2}, DType::int32); },
      "q has batch size 2, but with cu_seqlens it must be 1");
}

TEST(DeltaRuleErrors, Limits) {
  const auto keep = [](Sample&) {};
  expect_refusal({{}, {.tokens = 1, .key_size = 257}}, keep, "q's head size K is 257, but it must be from 1 to 256");
  expect_refusal({{}, {.tokens = 1, .value_size = 0}}, keep, "v's head size V is 0, but it must be from 1 to 512");
  expect_refusal({{}, {.tokens = 1, .value_size = 513}}, keep, "v's head size V is 513, but it must be from 1 to 512");
}

TEST(DeltaRuleErrors, Dtypes) {
  const auto expect = [](Array InputArrays<DeltaRule>::* operand, DType dtype, const std::string& message) {
    expect_refusal<InvalidDType>(
        {{}, {.tokens = 1, .offsets = {0, 1}}}, [&](Sample& s) { s.in.*operand = (s.in.*operand).to(dtype); }, message);
  };
  using In = InputArrays<DeltaRule>;
  expect(&In::q, DType::float64, "q has dtype float64, but it must be bfloat16 or float16 or float32");
  expect(&In::v, DType::float16, "v has dtype float16, but it must have q's, bfloat16");
  expect(&In::g, DType::float16, "g has dtype float16, but it must be float32 or q's, bfloat16");
  expect(&In::initial_state, DType::float64, "initial_state has dtype float64, but it must be bfloat16 or");
  expect(&In::cu_seqlens, DType::float32, "cu_seqlens has dtype float32, but it must be int32 or int64");
}

TEST(DeltaRuleErrors, Options) {
  expect_refusal(small(), [](Sample& s) { s.op.scale = std::nan(""); }, "scale is nan, but it must be finite");
  expect_refusal(small(), [](Sample& s) { s.op.num_householder = 2; }, "num_householder is 2, but");
  expect_refusal(small(), [](Sample& s) { s.op.allow_neg_eigval = true; }, "allow_neg_eigval is true, but it needs");
  expect_refusal(
      small(), [](Sample& s) { s.op.lower_bound = -5; }, "lower_bound is -5, but it needs use_gate_in_kernel");
  expect_refusal(
      small(), [](Sample& s) { s.use_raw_gates(), s.op.lower_bound = 1; },
      "lower_bound is 1, but it must be finite and negative");
  expect_refusal(
      small(), [](Sample& s) { s.in.A_log = zeros({4}); }, "A_log must not be given without use_gate_in_kernel");
  expect_refusal(
      small(kKda), [](Sample& s) { s.use_raw_gates(), s.in.dt_bias = zeros({8}); }, "dt_bias has shape [8], but");
}

TEST(DeltaRuleErrors, Gradients) {
  Sample s = small();
  const auto backward = [&] { execute(reference(), Pass::backward, s); };
  s.d_final_state = s.d_final_state.transposed(2, 3);
  EXPECT_THAT(backward, ThrowsMessage<InvalidArgument>(HasSubstr("d_final_state has shape [1, 4, 6, 8], but")));
  s.d_o = s.d_o.to(DType::float32);
  EXPECT_THAT(backward, ThrowsMessage<InvalidDType>(HasSubstr("d_o has dtype float32, but it must have v's")));
  s.d_o = s.in.q;
  EXPECT_THAT(backward, ThrowsMessage<InvalidArgument>(HasSubstr("d_o has shape [1, 5, 4, 8], but")));
}

TEST(DeltaRuleErrors, AnOutputMustNotOverlapAnInput) {
  const Sample s = small();
  EXPECT_THAT([&] { run(all_targets().front(), s.op, s.in, {.o = s.in.v}); },
              ThrowsMessage<InvalidArgument>(HasSubstr("o is written, so it must not overlap v")));
}

}  // namespace
}  // namespace verglas::test
