// Random Mamba-2 calls, and their comparison with `reference`.
#pragma once

#include "ops/mamba2/sizes.h"
#include "support/compare.h"

namespace verglas::test {

struct Shape {
  int64_t batch = 1, tokens = 150;
  /// Of packed sequences, if there are any.
  std::vector<double> offsets{};
  int64_t heads = 2, head_size = 16, groups = 1, state_size = 8;
  DType dtype = DType::bfloat16;
};

/// With D, dt_bias, the softplus and both states. The heads' memories range from a few tokens to a few hundred.
struct Sample {
  explicit Sample(const Shape& shape);

  mamba::Sizes sizes() const { return mamba::sizes_of(in); }
  InputArrays<Mamba2Backward> backward_inputs() const;
  /// Packed sequence n alone, as views.
  Sample sequence(int64_t n) const;
  /// Replaces the initial and the final state with a pool.
  void use_pool(int64_t slots, DType dtype = DType::float32);

  Random random{7};
  Mamba2 op{.dt_softplus = true, .output_final_state = true};
  InputArrays<Mamba2> in;
  Array d_y, d_final_state;
};

/// Bounds on the relative error in bfloat16. They shrink with the rounding of other dtypes.
struct Bounds {
  double forward = 0.004, gradients = 0.008;
  /// For A, D and dt_bias, each of which is a few sums that cancel.
  double parameters = 0.02;
};
constexpr Bounds kHard{0.01, 0.025, 0.04};

/// The outputs, and copies of the pool and the checkpoints as the call leaves them.
Arrays forward(const Target& target, const Sample& s);
/// With `saves`, from the states that the forward op saves.
Arrays backward(const Target& target, const Sample& s, bool saves);

void expect_near(const Sample& s, const Arrays& actual, const Arrays& expected, const Bounds& bounds = {});
void expect_right_forward(const Target& target, const Sample& s, const Bounds& bounds = {});
/// Forward and backward, and on a GPU both with and without saved states.
void expect_right(const Target& target, const Sample& s, const Bounds& bounds = {});

/// Packed sequence n's part of each result that has one.
Arrays part_of(const Arrays& results, const Sample& s, int64_t n);
void expect_same_bits(const Arrays& actual, const Arrays& expected);

class Mamba2Test : public TargetTest {
 protected:
  Mamba2Test() { allow_fallback({kFloat32Gemm, kDecodeCall}); }
  static bool is_gpu() { return target().device.type == DeviceType::cuda; }
};

}  // namespace verglas::test
