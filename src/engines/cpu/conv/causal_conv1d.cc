// The causal convolution, vectorised across channels. A tile of inputs follows the W-1 before it in one buffer.
#include "engines/cpu/conv/tile.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "host/workspace_allocator.h"
#include "ops/conv/sequences.h"

namespace verglas::cpu::VERGLAS_ISA {
namespace convolution {
namespace {

// One thread's memory, in rows. `taps` and `sums` have the bias's row last; `x` and `dz` start with their history.
struct Scratch {
  float *taps, *x, *result, *dz = nullptr, *sums = nullptr, *row = nullptr;

  Scratch(WorkspaceAllocator& memory, const conv::Sizes& s, const Tiling& tiling, bool backward) {
    const auto rows = [&](int64_t count) { return memory.allocate<float>(count * tiling.pitch); };
    taps = rows(s.width + 1);
    x = rows(s.width - 1 + tiling.tokens);
    result = rows(tiling.tokens);
    if (!backward) return;
    dz = rows(s.width - 1 + tiling.tokens);
    sums = rows(s.width + 1);
    row = rows(1);
  }
};

// What forward and backward both do for one block of channels.
template <class O>
class Task {
 public:
  using Inputs = typename O::template Inputs<TensorView>;
  using Outputs = typename O::template Outputs<TensorView>;

  Task(const O& op, const Inputs& in, const Outputs& out, const Tiling& tiling, int64_t task, const Scratch& scratch)
      : op_(op),
        in_(in),
        out_(out),
        s_(conv::sizes_of(op, in)),
        block_(tiling, task, s_.channels),
        scratch_(scratch),
        tile_tokens_(tiling.tokens),
        history_(s_.width - 1) {
    block_.clear(scratch_.taps, s_.width + 1);
    for (int64_t j = 0; j < s_.width; ++j) block_.load_column(row(scratch_.taps, j), in.weight, 0, j);
    if (in.bias) block_.load_column(row(scratch_.taps, s_.width), in.bias, 0, 0);
  }

 protected:
  float* row(float* tile, int64_t index) const { return tile + index * block_.pitch; }

  // Moves the last W-1 of a buffer's history and `tokens` new rows to its start.
  void retire(float* buffer, int64_t tokens) const {
    std::copy(row(buffer, tokens), row(buffer, tokens + history_), buffer);
  }

  // Loads the next tokens of x, and calls `finish(offset, z)` with the sums before the activation.
  template <class Finish>
  void convolve(int64_t batch, int64_t t, int64_t tokens, const Finish& finish) const {
    block_.load(row(scratch_.x, history_), in_.x, batch, t, tokens);
    filter(block_, scratch_.x, tokens, row(scratch_.taps, s_.width), scratch_.taps, 1, s_.width, finish);
  }

  void zero(const TensorView& x, const host::Sequence& tokens) const {
    block_.clear(scratch_.result, tile_tokens_);
    for (int64_t t = tokens.begin; t < tokens.end; t += tile_tokens_) {
      block_.store(scratch_.result, x, tokens.batch, t, std::min(tile_tokens_, tokens.end - t));
    }
  }

  const O& op_;
  const Inputs& in_;
  const Outputs& out_;
  conv::Sizes s_;
  Block block_;
  Scratch scratch_;
  int64_t tile_tokens_, history_;
};

class Forward : public Task<CausalConv1d> {
 public:
  using Task::Task;

  void run() const {
    const host::Slots slots(serving_of(op_, in_));
    const DraftTree tree(serving_of(op_, in_));
    const auto skip = [&](const host::Sequence& tokens) { zero(out_.y, tokens); };
    const auto visit = [&](const conv::Sequence& sequence) {
      const conv::StateUse state = conv::state_use(slots, in_, s_, sequence);
      if (state.slot == host::Slots::kPadding) return skip(sequence);
      in_.draft_parents&& tree.row(sequence.n) >= 0 ? write_tree(sequence, state, tree) : write_chain(sequence, state);
      conv::for_each_stored(op_, in_, conv::states_after(in_, out_), sequence, state,
                            [&](int64_t position, const TensorView& states, int64_t slot, int64_t column) {
                              load_input(scratch_.result, sequence, state, position);
                              block_.store_column(scratch_.result, states, slot, column);
                            });
    };
    conv::for_each_sequence(in_, s_, visit, skip);
  }

 private:
  void load_input(float* target, const conv::Sequence& sequence, const conv::StateUse& state, int64_t position) const {
    if (position >= 0) return block_.load(target, in_.x, sequence.batch, sequence.begin + position, 1);
    if (!state.resumes) return block_.clear(target, 1);
    block_.load_column(target, conv::states_before(in_), state.slot, state.columns.source(position));
  }

  // Their history is in place.
  void write_outputs(int64_t batch, int64_t t, int64_t tokens) const {
    convolve(batch, t, tokens, [y = scratch_.result, silu = op_.activation == ConvActivation::silu](int64_t at, Vec z) {
      store(y + at, silu ? z / (1.0F + exp(-z)) : z);
    });
    block_.store(scratch_.result, out_.y, batch, t, tokens);
  }

  void write_chain(const conv::Sequence& sequence, const conv::StateUse& state) const {
    for (int64_t i = 0; i < history_; ++i) load_input(row(scratch_.x, i), sequence, state, i - history_);
    for (int64_t t = sequence.begin; t < sequence.end; t += tile_tokens_) {
      const int64_t tokens = std::min(tile_tokens_, sequence.end - t);
      write_outputs(sequence.batch, t, tokens);
      retire(scratch_.x, tokens);
    }
  }

  void write_tree(const conv::Sequence& sequence, const conv::StateUse& state, const DraftTree& tree) const {
    for (int64_t t = 0; t < sequence.length(); ++t) {
      for (int64_t i = history_ - 1, position = t; i >= 0; --i)
        load_input(row(scratch_.x, i), sequence, state, position = tree.before(sequence.n, position));
      write_outputs(sequence.batch, sequence.begin + t, 1);
    }
  }
};

// dx is the reversed filter applied to dz, the gradient before the activation. So it comes out W-1 tokens late: first
// the history's, and the last W-1 tokens' once zeros have followed the sequence.
class Backward : public Task<CausalConv1dBackward> {
 public:
  using Task::Task;

  void run() const {
    block_.clear(scratch_.sums, s_.width + 1);
    conv::for_each_sequence(
        in_, s_, [&](const conv::Sequence& sequence) { differentiate(sequence); },
        [&](const host::Sequence& tokens) { zero(out_.d_x, tokens); });
    if (!out_.d_weight) return;
    for (int64_t j = 0; j < s_.width; ++j) block_.store_column(row(scratch_.sums, j), out_.d_weight, 0, j);
    if (out_.d_bias) block_.store_column(row(scratch_.sums, s_.width), out_.d_bias, 0, 0);
  }

 private:
  void differentiate(const conv::Sequence& sequence) const {
    block_.clear(scratch_.x, history_);
    block_.clear(scratch_.dz, history_);
    for (int64_t i = 0; in_.initial_state && sequence.first && i < history_; ++i) {
      block_.load_column(row(scratch_.x, i), in_.initial_state, sequence.n, s_.state_length - history_ + i);
    }
    for (int64_t p = -s_.state_length; p < -history_; ++p) {
      block_.clear(scratch_.result, 1);
      emit(sequence, p, 1);
    }
    for (int64_t p = 0; p < sequence.length() + history_; p += tile_tokens_) {
      const int64_t tokens = std::min(tile_tokens_, sequence.length() + history_ - p);
      const int64_t real = std::clamp<int64_t>(sequence.length() - p, 0, tokens);
      if (real > 0) find_dz(sequence.batch, sequence.begin + p, real);
      block_.clear(row(scratch_.dz, history_ + real), tokens - real);
      filter(block_, scratch_.dz, tokens, nullptr, row(scratch_.taps, history_), -1, s_.width,
             [dx = scratch_.result](int64_t at, Vec sum) { store(dx + at, sum); });
      emit(sequence, p - history_, tokens);
      retire(scratch_.dz, tokens);
    }
  }

  // Also adds the tokens' terms to the weights' sums.
  void find_dz(int64_t batch, int64_t t, int64_t tokens) const {
    float* dz = row(scratch_.dz, history_);
    block_.load(dz, in_.d_y, batch, t, tokens);
    if (op_.activation == ConvActivation::silu) {
      convolve(batch, t, tokens, [dz](int64_t at, Vec z) { store(dz + at, load(dz + at) * silu_slope(z)); });
    } else {
      block_.load(row(scratch_.x, history_), in_.x, batch, t, tokens);
    }
    for (int64_t j = 0; out_.d_weight && j <= s_.width; ++j) {
      for (int64_t c = 0; c < block_.pitch; c += kLanes) {
        Vec sum{};
        for (int64_t i = 0; i < tokens; ++i) {
          sum += load(row(dz, i) + c) * (j < s_.width ? load(row(scratch_.x, i + j) + c) : splat(1));
        }
        store(row(scratch_.sums, j) + c, load(row(scratch_.sums, j) + c) + sum);
      }
    }
    retire(scratch_.x, tokens);
  }

  // `result` holds the gradients of `count` inputs from `position` on. Adds the final state's, and stores them.
  void emit(const conv::Sequence& sequence, int64_t position, int64_t count) const {
    for (int64_t i = 0; in_.d_final_state && sequence.last && i < count; ++i) {
      const int64_t column = position + i - sequence.length() + s_.state_length;
      if (column < 0) continue;
      block_.load_column(scratch_.row, in_.d_final_state, sequence.n, column);
      for (int64_t c = 0; c < block_.count; ++c) row(scratch_.result, i)[c] += scratch_.row[c];
    }
    const int64_t of_state = std::clamp<int64_t>(-position, 0, count);
    for (int64_t i = 0; in_.initial_state && sequence.first && i < of_state; ++i) {
      block_.store_column(row(scratch_.result, i), out_.d_initial_state, sequence.n, s_.state_length + position + i);
    }
    block_.store(row(scratch_.result, of_state), out_.d_x, sequence.batch, sequence.begin + position + of_state,
                 count - of_state);
  }
};

template <class O, class Pass>
Decision configure(const Problem& problem) {
  constexpr bool kBackward = std::is_same_v<Pass, Backward>;
  const O& op = problem.op<O>();
  const conv::Sizes s = conv::sizes_of(op, problem.inputs<O>());
  const int threads = problem.device.processors;
  const Tiling tiling(s, problem.inputs<O>().x, threads);
  WorkspaceAllocator measure;
  static_cast<void>(Scratch(measure, s, tiling, kBackward));
  const auto run = [=, bytes = measure.bytes()](const Call& call) {
    const auto in = call.inputs<O>();
    const auto out = call.outputs<O>();
    parallel_for(tiling.tasks, threads, [&](int64_t task, int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      WorkspaceAllocator memory(call.workspace() + thread * bytes);
      Pass(op, in, out, tiling, task, Scratch(memory, s, tiling, kBackward)).run();
    });
  };
  return Launch{.run = run,
                .workspace_bytes = std::min<int64_t>(threads, tiling.tasks) * measure.bytes(),
                .detail = std::string(kIsaName)};
}

}  // namespace
}  // namespace convolution

void add_causal_conv1d(std::vector<Kernel>& kernels) {
  using namespace convolution;
  kernels.push_back({"causal_conv1d", {CausalConv1d::kName}, configure<CausalConv1d, Forward>});
  kernels.push_back(
      {"causal_conv1d_backward", {CausalConv1dBackward::kName}, configure<CausalConv1dBackward, Backward>});
}

}  // namespace verglas::cpu::VERGLAS_ISA
