// What the Mamba-2 ops refuse, and how they say so.
#include "mamba2/sample.h"

namespace verglas::test {
namespace {

template <class Error = InvalidArgument>
void expect_error(const std::function<void(Sample&)>& change, const std::string& message) {
  Sample s({.tokens = 4});
  change(s);
  expect_refused<Error>(s.op, s.in, message);
}

Array zeros(const Dims& shape, DType dtype = DType::bfloat16) { return Array::full(dtype, shape, 0); }

TEST(Mamba2Errors, NameTheOperandAndTheRule) {
  expect_error([](Sample& s) { s.in.A = zeros({2, 8}); }, "Mamba-1, which Verglas does not have");
  expect_error([](Sample& s) { s.in.B = s.in.C = zeros({1, 4, 3, 8}); },
               "mamba2: x has 2 heads, which is not a multiple of B's 3 groups");
  expect_error([](Sample& s) { s.in.C = zeros({1, 4, 1, 9}); },
               "C has shape [1, 4, 1, 9], but it must be [B,T,G,N] = [1, 4, 1, 8]");
  expect_error([](Sample& s) { s.in.B = s.in.C = zeros({1, 4, 1, 257}); },
               "the state size N is 257, but it must be from 1 to 256");
  expect_error([](Sample& s) { s.in.x = zeros({1, 4, 2, 513}); },
               "the head size P is 513, but it must be from 1 to 512");
  expect_error([](Sample& s) { s.in.D = zeros({16}); }, "D has shape [16], but it must be [H] or [H,P]");
  expect_error([](Sample& s) { s.in.dt = {}; }, "dt is missing");
  expect_error([](Sample& s) { s.op.dt_min = 2, s.op.dt_max = 1; }, "dt_min must be at most dt_max");
  expect_error([](Sample& s) { s.in.state_pool = s.in.initial_state; },
               "initial_state must not be given with state_pool");
  expect_error(
      [](Sample& s) { s.in.cu_seqlens = Array::of(DType::int32, {0, 4}), s.in.seq_idx = zeros({1, 4}, DType::int32); },
      "seq_idx must not be given with cu_seqlens");
  expect_error<InvalidDType>([](Sample& s) { s.in.B = s.in.B.to(DType::float32); },
                             "B has dtype float32, but it must have x's");
}

TEST(Mamba2Errors, BackwardChecksTheSavedStates) {
  const Sample s({.tokens = 4});
  auto in = s.backward_inputs();
  in.saved_states = zeros({2, 2, 1, 4096});
  expect_refused(Mamba2Backward{s.op}, in,
                 "saved_states has shape [2, 2, 1, 4096], but it must be what the forward op saves");
}

}  // namespace
}  // namespace verglas::test
