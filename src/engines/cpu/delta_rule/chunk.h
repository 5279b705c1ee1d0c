// A prepared chunk of one head: all that can be computed without the state, in the WY representation of
// docs/delta_rule.md.
//
// Decays are kept as factors d = exp(g) and are only ever multiplied, so no gate overflows or cancels. d(j,i] is the
// product of the factors of steps j+1 to i. T is never formed: U comes from forward substitution with I + A.
#pragma once

#include "engines/cpu/simd/matrix.h"
#include "ops/delta_rule/steps.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

using namespace dense;

/// Short chunks waste the least arithmetic, and this many steps already hide the state's trips through the cache.
constexpr int kChunk = 16;

/// What the heads of a call share.
struct Params {
  Params(const DeltaRule& op, const DeltaRule::Inputs<TensorView>& in)
      : op(op), in(in), sizes(delta::sizes_of(in)), steps(op, sizes) {}

  const DeltaRule& op;
  DeltaRule::Inputs<TensorView> in;
  delta::Sizes sizes;
  delta::Steps steps;
};

/// One value head of one sequence.
class Head {
 public:
  Head(const Params& params, int64_t sequence, int64_t index);

  int64_t chunks() const { return (end - begin + kChunk - 1) / kChunk; }
  /// The gate's input at a token, plus dt_bias. A scalar gate fills one vector.
  void read_gate(float* row, int64_t token) const;
  int64_t gate_width() const { return params.in.g.rank() == 4 ? params.sizes.key_size : 1; }
  Vec log_decay(Vec input) const;
  void prefetch(int64_t step_index) const;

  const Params& params;
  int64_t sequence, index, batch;
  /// In steps.
  int64_t begin, end;
  /// exp(A_log).
  float rate;

 private:
  float bias_[DeltaRule::kMaxHeadSize] = {};
};

class Chunk {
 public:
  Chunk() = default;
  Chunk(WorkspaceAllocator& allocator, const delta::Sizes& sizes);

  /// Reads up to `most` steps of a head, after the first `done`, and computes their factors.
  void prepare(const Head& head, int64_t done, int64_t most = kChunk);
  /// Computes U, and O if `with_output`, from the entering state. Without `with_values`, v is zero and the state K x K.
  void solve(Matrix state, bool with_output, bool with_values = true) const;
  /// After `solve`, moves the state to the end of the chunk.
  void advance(Matrix state, bool with_values = true) const;

  /// Computes O step by step, and moves a state that is stored V x K to the end of the chunk.
  void recur_transposed(Matrix state) const;

  Matrix o() const { return results_; }
  Matrix u() const { return results_.from(rows); }

  int64_t key_size = 0, value_size = 0;
  int rows = 0;
  delta::Step steps[kChunk];
  /// After their activations; q is also scaled.
  Matrix q, k, v, d, b, w, e;
  /// Qg above Eg, each of `rows` rows.
  Matrix qg_eg;
  Matrix kr, p, minus_a;
  /// d(-1,last].
  float* decay = nullptr;

 private:
  void read_step(const Head& head, int row);
  void read_decay(const Head& head, int row);
  void score(const Head& head, int64_t next_step);

  Matrix results_;
};

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
