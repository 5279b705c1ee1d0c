// Random inputs for the delta-rule ops.
#pragma once

#include "support/run.h"

namespace verglas::test {

constexpr DeltaVariant kGdn = DeltaVariant::gated_delta_net, kKda = DeltaVariant::kimi_delta_attention,
                       kGdn2 = DeltaVariant::gated_delta_net_v2, kGdp = DeltaVariant::gated_delta_product;

struct Flavour {
  DeltaVariant variant = kGdn;
  DType dtype = DType::bfloat16;
};

/// Each variant in bfloat16, and each dtype with a scalar and with a vector gate.
constexpr Flavour kFlavours[] = {{kGdn},
                                 {kGdn, DType::float16},
                                 {kGdn, DType::float32},
                                 {kKda},
                                 {kKda, DType::float32},
                                 {kGdn2},
                                 {kGdn2, DType::float16},
                                 {kGdp}};

struct Shape {
  int64_t batch = 1, tokens = 100;
  /// Of packed sequences.
  std::vector<double> offsets{};
  int64_t k_heads = 1, v_heads = 2, q_heads = k_heads;
  int64_t key_size = 128, value_size = 128;
  /// For GDP.
  int64_t num_householder = 2;
  bool with_states = true;
};

/// The operands of all the ops. By default q and k are normalised in the call, and the gates are mild.
struct Sample {
  Sample(Flavour flavour, const Shape& shape, uint64_t seed = 1);

  /// Replaces the gates by logits in q's dtype, and has the op apply the activations.
  void use_raw_gates();
  /// Gives every key of a head the same part, of deviation `common`, and a part of its own.
  void correlate_keys(double common, double own);
  /// Sequence n of a packed sample, as views.
  Sample sequence(int64_t n) const;

  /// The operands with a token axis, and with an axis of sequences.
  std::vector<Array*> by_token() { return {&in.q, &in.k, &in.v, &in.g, &in.beta, &in.b, &in.w, &d_o}; }
  std::vector<Array*> by_sequence() { return {&in.initial_state, &d_final_state}; }
  std::vector<Array*> all();

  DeltaRule op;
  InputArrays<DeltaRule> in;
  Array d_o, d_final_state;
  Random random;
};

std::ostream& operator<<(std::ostream& out, const Sample& sample);

/// The rows of x for tokens from `begin` to `end`, of `tokens` in all.
Array token_slice(const Array& x, int64_t begin, int64_t end, int64_t tokens);

}  // namespace verglas::test
