// The backward pass. A task computes its states before every chunk, and then goes back through the chunks. Sums over
// heads and sequences are kept for each task and added up at
// the end, so their bits do not depend on the number of threads.
#include "engines/cpu/mamba2/chunk.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/rows.h"
#include "engines/cpu/simd/workers.h"
#include "host/tokens.h"

namespace verglas::cpu::VERGLAS_ISA::mamba2 {
namespace {

using Outputs = Mamba2Backward::Outputs<TensorView>;

constexpr int64_t kTaskHeads = 4;

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const mamba::Sizes& s)
      : task_rows(std::min(kTaskHeads, s.heads_per_group()) * s.head_size),
        chunk(allocator, s),
        history(allocator, (s.tokens / kChunk + 1) * task_rows, s.state_size),
        carried(allocator, task_rows, s.state_size),
        zeros(allocator, task_rows, s.state_size),
        dy(allocator, kChunk, s.head_size),
        b_transposed(allocator, s.state_size, kChunk),
        w(allocator, kChunk, kChunk),
        raw(allocator, kChunk, kChunk),
        through_state(allocator, kChunk, s.state_size),
        db(allocator, kChunk, s.state_size),
        dc(allocator, kChunk, s.state_size),
        dw(allocator, kChunk, kChunk) {}

  int64_t task_rows;
  Chunk chunk;
  /// The task's states before each chunk. Those that it carries along: first the states, and then their gradients.
  Matrix history, carried;
  /// The states where `seq_idx` changes.
  Matrix zeros;
  Matrix dy, b_transposed, w, raw, through_state;
  /// Summed over the task.
  Matrix db, dc, dw;
};

// The terms of the gradients that sum over heads or over sequences.
class Parts {
 public:
  enum Column : uint8_t { kRate, kBias };

  Parts(WorkspaceAllocator& allocator, const mamba::Sizes& s)
      : s_(s),
        b_(allocator, s.batch * s.tokens * s.groups * Task::per_group(s, kTaskHeads), s.state_size),
        c_(allocator, s.batch * s.tokens * s.groups * Task::per_group(s, kTaskHeads), s.state_size),
        skips_(allocator, s.sequences * s.heads, s.head_size),
        scalars_(allocator.allocate<double>(2 * s.sequences * s.heads)) {}

  float* skip(const Task& task, int64_t head) const { return skips_[task.sequence * s_.heads + head]; }
  double* scalars(const Task& task, int64_t head) const { return scalars_ + 2 * (task.sequence * s_.heads + head); }

  void set_keys(const Task& task, const Scratch& scratch) const {
    for (int i = 0; i < scratch.chunk.rows; ++i) {
      const int64_t row = first_row(task.tokens.batch, scratch.chunk.first + i, task.group) + task.number;
      std::copy_n(scratch.db[i], padded(s_.state_size), b_[row]);
      std::copy_n(scratch.dc[i], padded(s_.state_size), c_[row]);
    }
  }

  void store_keys(const Outputs& out, int64_t batch, int64_t token) const {
    for (int64_t group = 0; group < s_.groups; ++group) {
      for (const auto& [parts, target] : {std::pair{b_, &out.d_B}, std::pair{c_, &out.d_C}}) {
        const Matrix own = parts.from(first_row(batch, token, group));
        for (int64_t part = 1; part < Task::per_group(s_, kTaskHeads); ++part)
          set_row(own[0], s_.state_size, [&](int64_t j) { return load(own[0] + j) + load(own[part] + j); });
        write_row(own[0], *target, batch, token, group);
      }
    }
  }

  void store_parameters(const Outputs& out, int64_t head) const {
    const auto over_sequences = [&](const auto& term) {
      double sum = 0;
      for (int64_t n = 0; n < s_.sequences; ++n) sum += term(n * s_.heads + head);
      return sum;
    };
    host::put(out.d_A, over_sequences([&](int64_t i) { return scalars_[2 * i + kRate]; }), head);
    if (out.d_dt_bias)
      host::put(out.d_dt_bias, over_sequences([&](int64_t i) { return scalars_[2 * i + kBias]; }), head);
    double whole = 0;
    for (int64_t p = 0; out.d_D && p < s_.head_size; ++p) {
      const double channel = over_sequences([&](int64_t i) { return skips_[i][p]; });
      out.d_D.rank() == 2 ? host::put(out.d_D, channel, head, p) : host::put(out.d_D, whole += channel, head);
    }
  }

 private:
  int64_t first_row(int64_t batch, int64_t token, int64_t group) const {
    return ((batch * s_.tokens + token) * s_.groups + group) * Task::per_group(s_, kTaskHeads);
  }

  mamba::Sizes s_;
  Matrix b_, c_, skips_;
  double* scalars_;
};

// The terms of the gradients of a chunk's steps.
struct StepTerms {
  // Of G_i, which each log decay up to token i gets. Of f_i, which each later one gets. Of d_i where it scales x.
  double ahead[kChunk]{}, behind[kChunk]{}, direct[kChunk]{};
  // Of exp(Gc), which all get.
  double whole = 0;
};

void differentiate_gate(const TensorView& z, int64_t head, Matrix state, const TensorView& d_z,
                        const Scratch& scratch) {
  const Chunk& k = scratch.chunk;
  k.compute_y(state);
  k.read(k.z, z, head);
  for (int i = 0; i < k.rows; ++i) {
    set_row(k.y[i], k.head_size,
            [&](int64_t p) { return load(k.y[i] + p) * load(scratch.dy[i] + p) * silu_slope(load(k.z[i] + p)); });
  }
  k.write(k.y, d_z, head);
  k.apply_gate(scratch.dy, z, head);
}

// Adds to dW, and leaves W * L in the chunk's `scores`.
void differentiate_scores(const Scratch& scratch, StepTerms& terms) {
  const Chunk& k = scratch.chunk;
  transpose(k.y_transposed, k.x, k.rows, k.head_size);
  multiply(scratch.raw, plain(scratch.dy), k.y_transposed, {k.rows, k.head_size, k.rows});
  Vec lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<float>(lane);
  float column_sums[kChunk] = {};
  for (int i = 0; i < k.rows; ++i) {
    Vec row_sum{};
    fill_row(k.scores[i], k.rows, 0);
    for (int j = 0; j <= i; j += kLanes) {
      const Vec depth = static_cast<float>(i - j) - lanes, w = load(scratch.w[i] + j);
      const Vec decays = exp(k.log_decays[i] - load(k.log_decays + j));
      const Vec dw = depth >= 0 ? load(scratch.raw[i] + j) * decays * load(k.steps + j) : Vec{};
      const Vec f = depth > 0 ? w * dw : Vec{};
      store(k.scores[i] + j, depth >= 0 ? w * decays : Vec{});
      store(scratch.dw[i] + j, load(scratch.dw[i] + j) + dw);
      store(column_sums + j, load(column_sums + j) + f);
      row_sum += f;
    }
    terms.ahead[i] = sum(row_sum);
  }
  for (int i = 0; i < k.rows; ++i) terms.ahead[i] -= column_sums[i];
}

// Leaves dX in the chunk's `y`.
void differentiate_x(Matrix d_state, const Scratch& scratch, float* d_skip, StepTerms& terms) {
  const Chunk& k = scratch.chunk;
  multiply(k.y_transposed, plain(d_state), scratch.b_transposed, {k.head_size, k.state_size, k.rows});
  k.add_within_chunk(scratch.dy, k.to_end);
  for (int i = 0; i < k.rows; ++i) {
    const float* dy = scratch.dy[i];
    terms.direct[i] = dot(k.x[i], k.y[i], k.head_size);
    set_row(k.y[i], k.head_size,
            [&](int64_t p) { return k.steps[i] * load(k.y[i] + p) + load(k.skip[0] + p) * load(dy + p); });
    set_row(d_skip, k.head_size, [&](int64_t p) { return load(d_skip + p) + load(k.x[i] + p) * load(dy + p); });
  }
}

// total += factors * (values state). Adds the sums along the rows of keys times that term to `row_sums`.
void add_through_state(Matrix total, Matrix values, Matrix state, const float* factors, Matrix keys, double* row_sums,
                       const Scratch& scratch) {
  const Chunk& k = scratch.chunk;
  multiply(scratch.through_state, plain(values), state, {k.rows, k.head_size, k.state_size});
  for (int i = 0; i < k.rows; ++i) {
    const float* row = scratch.through_state[i];
    row_sums[i] += factors[i] * dot(keys[i], row, k.state_size);
    set_row(total[i], k.state_size, [&](int64_t j) { return load(total[i] + j) + factors[i] * load(row + j); });
  }
}

void differentiate_keys(Matrix state, Matrix d_state, const Scratch& scratch, StepTerms& terms) {
  const Chunk& k = scratch.chunk;
  add_through_state(scratch.dc, scratch.dy, state, k.from_start, k.c, terms.ahead, scratch);
  add_through_state(scratch.db, k.x, d_state, k.weights, k.b, terms.behind, scratch);
  for (int64_t p = 0; p < k.head_size; ++p)
    terms.whole += k.from_start[k.rows - 1] * dot(state[p], d_state[p], k.state_size);
}

void differentiate_steps(const Task& task, int64_t head, const Chunk& k, StepTerms& terms, const TensorView& d_dt,
                         double* sums) {
  const double rate = mamba::rate_of(task.op, task.in.A, head);
  for (int i = k.rows - 2; i >= 0; --i) terms.ahead[i] += terms.ahead[i + 1];
  double before = terms.whole;
  for (int i = 0; i < k.rows; before += terms.behind[i++]) {
    if (!k.resets[i]) {
      const double d_log_decay = terms.ahead[i] + before;
      terms.direct[i] += rate * d_log_decay;
      sums[Parts::kRate] += k.steps[i] * d_log_decay * (task.op.A_is_log ? rate : 1);
    }
    host::put(d_dt, terms.direct[i] * k.slopes[i], k.batch, k.first + i, head);
    sums[Parts::kBias] += terms.direct[i] * k.slopes[i];
  }
}

void compute_history(const Task& task, Scratch& scratch) {
  Chunk& k = scratch.chunk;
  task.read_states(scratch.carried, task.in.initial_state, task.sequence);
  for (int64_t done = 0; done < task.length(); done += k.rows) {
    if (done % kChunk == 0) {
      std::copy(scratch.carried[0], scratch.carried[task.heads * k.head_size],
                scratch.history[done / kChunk * scratch.task_rows]);
    }
    if (done / kChunk + 1 == task.chunks()) break;
    k.select(task, done);
    if (k.starts_anew) task.clear_states(scratch.carried);
    task.each_head(scratch.carried, [&](int64_t head, Matrix state) {
      k.select_head(task, head);
      k.advance(state, k.x, k.weights, k.b);
    });
  }
}

// Selects the chunk that ends after `end` tokens.
void start_chunk(const Task& task, int64_t end, Scratch& scratch) {
  Chunk& k = scratch.chunk;
  int64_t begin = end - 1;
  while (begin % kChunk != 0 && !task.starts_anew(begin)) --begin;
  k.select(task, begin);
  k.read(k.c, task.in.C, task.group);
  if (task.in.z) k.prepare_y();
  transpose(scratch.b_transposed, k.b, k.rows, k.state_size);
  multiply(scratch.w, plain(k.c), scratch.b_transposed, {k.rows, k.state_size, k.rows});
  for (const Matrix& total : {scratch.db, scratch.dc, scratch.dw}) std::fill(total[0], total[k.rows], 0.0F);
}

void finish_chunk(const Task& task, const Parts& parts, const Scratch& scratch) {
  const Chunk& k = scratch.chunk;
  float ones[kChunk];
  fill_row(ones, kChunk, 1);
  multiply(scratch.dc, plain(scratch.dw), k.b, {k.rows, k.rows, k.state_size}, ones);
  multiply(scratch.db, transposed(scratch.dw), k.c, {k.rows, k.rows, k.state_size}, ones);
  parts.set_keys(task, scratch);
}

void run_task(const Task& task, const Mamba2Backward::Inputs<TensorView>& in, const Outputs& out, const Parts& parts,
              Scratch& scratch) {
  Chunk& k = scratch.chunk;
  compute_history(task, scratch);
  task.read_states(scratch.carried, in.d_final_state, task.sequence);
  for (int64_t head = task.first_head; head < task.first_head + task.heads; ++head) {
    fill_row(parts.skip(task, head), k.head_size, 0);
    std::fill_n(parts.scalars(task, head), 2, 0);
  }
  if (in.seq_idx) task.clear_states(scratch.zeros);
  for (int64_t end = task.length(); end > 0; end -= k.rows) {
    start_chunk(task, end, scratch);
    const Matrix states = k.starts_anew ? scratch.zeros : scratch.history.from((end - 1) / kChunk * scratch.task_rows);
    task.each_head(scratch.carried, [&](int64_t head, Matrix d_state) {
      const Matrix state = states.from((head - task.first_head) * k.head_size);
      k.select_head(task, head);
      k.read(scratch.dy, in.d_y, head);
      if (in.z) differentiate_gate(in.z, head, state, out.d_z, scratch);
      StepTerms terms;
      differentiate_scores(scratch, terms);
      differentiate_x(d_state, scratch, parts.skip(task, head), terms);
      k.write(k.y, out.d_x, head);
      differentiate_keys(state, d_state, scratch, terms);
      differentiate_steps(task, head, k, terms, out.d_dt, parts.scalars(task, head));
      k.advance(d_state, scratch.dy, k.from_start, k.c);
    });
    finish_chunk(task, parts, scratch);
    if (k.starts_anew) task.clear_states(scratch.carried);
  }
  task.write_states(scratch.carried, out.d_initial_state, task.sequence);
}

}  // namespace

Decision configure_backward(const Problem& problem) {
  const mamba::Sizes s = mamba::sizes_of(mamba::forward_inputs(problem.inputs<Mamba2Backward>()));
  const Workers<Scratch, mamba::Sizes> workers(problem.device, Task::count(s, kTaskHeads), s);
  const auto run = [=, op = problem.op<Mamba2Backward>(), threads = problem.device.processors](const Call& call) {
    const auto in = call.inputs<Mamba2Backward>();
    const auto out = call.outputs<Mamba2Backward>();
    const Inputs inputs = mamba::forward_inputs(in);
    WorkspaceAllocator allocator(call.workspace() + workers.bytes());
    const Parts parts(allocator, s);
    for (const TensorView& x : {out.d_x, out.d_dt, out.d_B, out.d_C, out.d_z})
      host::clear_unused_tokens(x, in.cu_seqlens, s.tokens);
    workers.run(call.workspace(), [&](int64_t index, Scratch& scratch) {
      run_task(Task(op, inputs, index, kTaskHeads), in, out, parts, scratch);
    });
    for (int64_t n = 0; n < s.sequences; ++n) {
      const host::Sequence tokens = host::sequence_at(in.cu_seqlens, n, s.tokens);
      parallel_for(tokens.end - tokens.begin, threads,
                   [&](int64_t i, int) { parts.store_keys(out, tokens.batch, tokens.begin + i); });
    }
    for (int64_t head = 0; head < s.heads; ++head) parts.store_parameters(out, head);
  };
  WorkspaceAllocator shared;
  const Parts measured(shared, s);
  return Launch{.run = run,
                .workspace_bytes = workers.bytes() + shared.bytes(),
                .detail = concat(kIsaName, ", chunks of ", kChunk)};
}

}  // namespace verglas::cpu::VERGLAS_ISA::mamba2
