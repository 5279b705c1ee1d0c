// Mamba-2 with pools, drafts and checkpoints.
#include <cmath>

#include "mamba2/sample.h"
#include "support/crowded.h"

namespace verglas::test {
namespace {

class Mamba2Serving : public Mamba2Test {};

TEST_P(Mamba2Serving, DecodeComputesInFloat32) {
  for (const auto& [head_size, state_size] : {std::pair{64, 128}, {80, 64}, {24, 256}, {7, 30}}) {
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      Sample s({.batch = 3, .tokens = 1, .head_size = head_size, .state_size = state_size});
      s.use_pool(4, dtype);
      s.in.state_indices = Array::of(DType::int32, {3, -1, 0});
      expect_right_forward(target(), s);
      if (dtype != DType::float32) continue;
      EXPECT_LE(relative_error(forward(target(), s)["state_pool"], forward(reference(), s)["state_pool"]), 1e-6);
    }
  }
}

TEST_P(Mamba2Serving, DecodesAndPromptsInOneCall) {
  const double end = is_gpu() ? 4000 : 330;
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    Sample s({.tokens = static_cast<int64_t>(end) + 5, .offsets = {0, 1, 2, 2, 2, 10, 19, 160, 200, end}});
    s.use_pool(10, dtype);
    s.op.null_slot = 0;
    s.in.z = s.random.normal(DType::bfloat16, s.in.x.shape);
    s.in.state_indices = Array::of(DType::int64, {9, 0, 1, 2, 3, 4, 12, 6, 7});
    s.in.has_initial_state = Array::of(DType::boolean, {1, 1, 1, 0, 0, 1, 1, 0, 1});
    expect_right_forward(target(), s, {.forward = 0.005});
  }
}

TEST_P(Mamba2Serving, PromptsAndDecodesAmongManyEmptyRows) {
  const int64_t rows = 1100;
  Shape shape{.offsets = {0}, .head_size = 8};
  for (int64_t n = 0; n < rows; ++n)
    shape.offsets.push_back(shape.offsets.back() + (n == 1050 ? 900 : n % 50 == 7 ? 12 : n % 20 == 3 ? 1 : 0));
  shape.tokens = static_cast<int64_t>(shape.offsets.back());
  Sample s(shape);
  s.use_pool(rows);
  s.in.has_initial_state = Array::generate(DType::boolean, {rows}, [](int64_t n) { return n % 11 != 0; });
  expect_right_forward(target(), s);
}

TEST_P(Mamba2Serving, PackedDecodes) {
  Sample s({.tokens = 12, .offsets = {1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 11}});
  s.use_pool(12);
  expect_right_forward(target(), s);
}

// The block that ends such a sequence may write its slot before the block that starts it has read it.
TEST_P(Mamba2Serving, ASequenceThatCrossesASplitPointReadsItsSlotFirst) {
  if (!is_gpu()) return;
  Shape shape{.tokens = 8000};
  for (int offset = 0; offset <= 8000; offset += 200) shape.offsets.push_back(offset);
  Sample s(shape);
  s.use_pool(40);
  expect_right_forward(target(), s);
}

TEST_P(Mamba2Serving, Drafts) {
  allow_fallback({kDraftTokens});
  Sample s({.tokens = 19, .offsets = {0, 4, 6, 9, 13}});
  s.use_pool(14);
  s.in.state_indices =
      Array::of(DType::int32, {0, 1, 2, 3, 7, 6, 5, 4, -1, -1, -1, -1, 8, 9, -1, 11}).viewed({4, 4}, {4, 1});
  s.in.num_accepted_tokens = Array::of(DType::int32, {4, 0, 1, 2});
  expect_right_forward(target(), s);
}

TEST_P(Mamba2Serving, Checkpoints) {
  for (const int64_t every : {64, 192}) {
    const double end = is_gpu() ? 3000 : 600;
    Sample s({.tokens = static_cast<int64_t>(end), .offsets = {0, 1, 193, 330, end}});
    s.use_pool(4);
    s.in.state_indices = Array::of(DType::int32, {0, 1, -1, 3});
    s.op.checkpoint_every_n_tokens = every;
    s.in.checkpoints =
        Array::full(every == 64 ? DType::float32 : DType::bfloat16, {s.in.x.shape[1] / every, 2, 16, 8}, 1);
    expect_right_forward(target(), s);
  }
}

TEST_P(Mamba2Serving, ASlotThatRepeatsIsAnError) {
  for (const int64_t tokens : {1, 70}) {
    Sample s({.batch = 3, .tokens = tokens});
    s.use_pool(4);
    s.in.state_indices = Array::of(DType::int32, {2, 1, 2});
    EXPECT_THAT([&] { forward(target(), s); },
                testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr("slot 2 to sequences 0 and 2")));
  }
}

INSTANTIATE_TEST_SUITE_P(, Mamba2Serving, testing::ValuesIn(all_and_crowded_targets()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace verglas::test
