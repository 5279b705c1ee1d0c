// One chunk of Mamba-2, a head at a time, in float32 scratch. docs/mamba2.md has the algebra and its names.
#pragma once

#include "engines/cpu/simd/matrix.h"
#include "ops/mamba2/sizes.h"
#include "ops/mamba2/step.h"
#include "verglas/engine.h"

namespace verglas::cpu::VERGLAS_ISA::mamba2 {

using namespace dense;
using Inputs = Mamba2::Inputs<TensorView>;

constexpr int kChunk = 32;
/// Below this, exp is zero in float32.
constexpr float kLeastLogDecay = -88;

/// Some heads of one group of one sequence, which share the work on B and C.
struct Task {
  /// The tasks of one group, if each has up to `most` heads.
  static int64_t per_group(const mamba::Sizes& s, int64_t most) { return (s.heads_per_group() + most - 1) / most; }
  static int64_t count(const mamba::Sizes& s, int64_t most) { return s.sequences * s.groups * per_group(s, most); }

  Task(const Mamba2& op, const Inputs& in, int64_t index, int64_t most)
      : op(op),
        in(in),
        sizes(mamba::sizes_of(in)),
        number(index % per_group(sizes, most)),
        group(index / per_group(sizes, most) % sizes.groups),
        sequence(index / per_group(sizes, most) / sizes.groups),
        first_head(group * sizes.heads_per_group() + number * most),
        heads(std::min(most, sizes.heads_per_group() - number * most)),
        tokens(host::sequence_at(in.cu_seqlens, sequence, sizes.tokens)) {}

  int64_t length() const { return tokens.end - tokens.begin; }
  int64_t chunks() const { return (length() + kChunk - 1) / kChunk; }
  /// Whether `seq_idx` changes after the first `done` tokens.
  bool starts_anew(int64_t done) const { return mamba::starts_anew(in.seq_idx, tokens.batch, tokens.begin + done); }
  void clear_states(Matrix states) const { read_states(states, {}, 0); }

  /// Calls `visit(head, state)` for each head. `states` has theirs one after the other.
  template <class Visit>
  void each_head(Matrix states, const Visit& visit) const {
    for (int64_t i = 0; i < heads; ++i) visit(first_head + i, states.from(i * sizes.head_size));
  }
  /// Zero if x is absent.
  void read_states(Matrix states, const TensorView& x, int64_t slot) const {
    each_head(states,
              [&](int64_t head, Matrix state) { read_state(state, x, slot, head, sizes.head_size, sizes.state_size); });
  }
  void write_states(Matrix states, const TensorView& x, int64_t slot) const {
    each_head(states, [&](int64_t head, Matrix state) { write_state(state, x, slot, head); });
  }

  const Mamba2& op;
  const Inputs& in;
  mamba::Sizes sizes;
  /// `number` counts within the group.
  int64_t number, group, sequence, first_head, heads;
  host::Sequence tokens;
};

struct Chunk {
  Chunk(WorkspaceAllocator& allocator, const mamba::Sizes& sizes);

  /// Takes up to `most` tokens, after the task's first `done`, and reads their B. They end where `seq_idx` changes,
  /// and at each multiple of `kChunk`.
  void select(const Task& task, int64_t done, int most = kChunk);
  /// Reads the head's x and D, and computes its steps and decays.
  void select_head(const Task& task, int64_t head);
  /// The chunk's rows of a [B,T,*,*] tensor.
  void read(Matrix to, const TensorView& from, int64_t head_or_group) const;
  void write(Matrix from, const TensorView& to, int64_t head) const;
  /// values *= silu(z), if there is a z.
  void apply_gate(Matrix values, const TensorView& gate, int64_t head) const;

  /// S <- exp(Gc) S + (factors * values)' keys.
  void advance(Matrix state, Matrix values, const float* factors, Matrix keys) const;
  /// C' and W', from B and C.
  void prepare_y() const;
  /// Computes y before its gate, from those, x and the state before the chunk.
  void compute_y(Matrix state) const;
  /// The same token by token, while advancing the state. It is faster for a few tokens.
  void recur(Matrix state) const;
  /// y = e * `y_transposed`' + `scores`' values, for any factors e. The results of `compute_y` and dX both have this
  /// form.
  void add_within_chunk(Matrix values, const float* factors) const;

  int64_t head_size, state_size, batch = 0, first = 0;
  int rows = 0;
  /// Whether `seq_idx` changes at its first token.
  bool starts_anew = false;
  /// G, exp(A d), d and its derivative by dt, e, f, and f d.
  float log_decays[kChunk]{}, decays[kChunk]{}, steps[kChunk]{}, slopes[kChunk]{};
  float from_start[kChunk]{}, to_end[kChunk]{}, weights[kChunk]{};
  /// Whether a token's decay is zero, so that its log has no gradient.
  bool resets[kChunk]{};
  Matrix x, b, c, y, z, scaled, skip;
  Matrix c_transposed, w_transposed, y_transposed, scores;

 private:
  void compute_steps(const Task& task, int64_t head);

  float* keep_;
};

Decision configure_backward(const Problem& problem);

}  // namespace verglas::cpu::VERGLAS_ISA::mamba2
