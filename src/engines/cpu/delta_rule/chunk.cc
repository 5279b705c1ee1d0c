#include "engines/cpu/delta_rule/chunk.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

// `score` takes this many earlier steps at a time.
constexpr int kScoreColumns = 4;

void read_key(float* row, const Head& head, const TensorView& x, int64_t token, int64_t x_head, float scale) {
  const int64_t size = x.shape[3];
  read_row(row, x, head.batch, token, x_head);
  if (head.params.op.use_qk_l2norm_in_kernel) {
    scale /= std::sqrt(dot(row, row, size) + static_cast<float>(delta::kNormEpsilon));
  }
  set_row(row, size, [&](int64_t i) { return scale * load(row + i); });
}

// b or w. A scalar is repeated.
void read_strength(float* row, int64_t size, const Head& head, const TensorView& x, int64_t update, bool doubled) {
  const bool squash = head.params.op.use_beta_sigmoid_in_kernel;
  const auto activate = [&](Vec input) { return squash ? (doubled ? 2.0F : 1.0F) * sigmoid(input) : input; };
  if (x.rank() == 3) {
    fill_row(row, size, activate(splat(static_cast<float>(host::at(x, head.batch, update, head.index))))[0]);
  } else {
    read_row(row, x, head.batch, update, head.index);
    set_row(row, size, [&](int64_t i) { return activate(load(row + i)); });
  }
}

}  // namespace

Head::Head(const Params& params, int64_t sequence, int64_t index) : params(params), sequence(sequence), index(index) {
  const host::Sequence tokens = host::sequence_at(params.in.cu_seqlens, sequence, params.sizes.tokens);
  batch = tokens.batch;
  begin = tokens.begin * params.steps.per_token();
  end = tokens.end * params.steps.per_token();
  rate = params.in.A_log ? static_cast<float>(std::exp(host::at(params.in.A_log, index))) : 1;
  const TensorView bias = delta::by_channel(params.in.dt_bias, params.sizes);
  for (int64_t i = 0; bias && i < gate_width(); ++i) bias_[i] = static_cast<float>(host::at(bias, index, i));
}

void Head::read_gate(float* row, int64_t token) const {
  if (params.in.g.rank() == 3) {
    store(row, splat(static_cast<float>(host::at(params.in.g, batch, token, index)) + bias_[0]));
  } else {
    read_row(row, params.in.g, batch, token, index);
    set_row(row, gate_width(), [&](int64_t i) { return load(row + i) + load(bias_ + i); });
  }
}

Vec Head::log_decay(Vec input) const {
  if (!params.op.use_gate_in_kernel) return input;
  return params.op.lower_bound ? static_cast<float>(*params.op.lower_bound) * sigmoid(rate * input)
                               : -rate * softplus(input);
}

void Head::prefetch(int64_t step_index) const {
  const auto& in = params.in;
  const delta::Step step = params.steps.at(step_index, static_cast<int>(index));
  prefetch_row(in.g, batch, step.token, index);
  if (step.q_head >= 0) prefetch_row(in.q, batch, step.token, step.q_head);
  if (step.update < 0) return;
  prefetch_row(in.k, batch, step.update, index / params.steps.k_group());
  for (const TensorView* x : {&in.v, &in.beta, &in.b, &in.w}) prefetch_row(*x, batch, step.update, index);
}

Chunk::Chunk(WorkspaceAllocator& allocator, const delta::Sizes& sizes)
    : key_size(sizes.key_size), value_size(sizes.value_size), decay(allocator.allocate<float>(padded(key_size))) {
  for (Matrix* x : {&q, &k, &d, &b, &e, &kr}) *x = Matrix(allocator, kChunk, key_size);
  for (Matrix* x : {&v, &w}) *x = Matrix(allocator, kChunk, value_size);
  for (Matrix* x : {&p, &minus_a}) *x = Matrix(allocator, kChunk, kChunk);
  qg_eg = Matrix(allocator, 2 * kChunk, key_size);
  results_ = Matrix(allocator, 2 * kChunk, std::max(key_size, value_size));
}

void Chunk::read_step(const Head& head, int row) {
  const auto& [op, in, sizes, all_steps] = head.params;
  const delta::Step& step = steps[row];
  if (step.q_head >= 0) {
    read_key(q[row], head, in.q, step.token, step.q_head, static_cast<float>(delta::scale_of(op, sizes)));
  } else {
    fill_row(q[row], key_size, 0);
  }
  if (step.update >= 0) {
    read_key(k[row], head, in.k, step.update, head.index / all_steps.k_group(), 1);
    read_row(v[row], in.v, head.batch, step.update, head.index);
    read_strength(b[row], key_size, head, in.b ? in.b : in.beta, step.update, op.allow_neg_eigval);
    read_strength(w[row], value_size, head, in.w ? in.w : in.beta, step.update, op.allow_neg_eigval && !in.w);
  } else {
    for (const Matrix& x : {k, b}) fill_row(x[row], key_size, 0);
    for (const Matrix& x : {v, w}) fill_row(x[row], value_size, 0);
  }
}

// Also adds the step's log decay to `decay`.
void Chunk::read_decay(const Head& head, int row) {
  float* factors = d[row];
  if (!steps[row].decays) return fill_row(factors, key_size, 1);
  head.read_gate(factors, steps[row].token);
  const int64_t width = head.gate_width();
  // Two short loops overlap more of their long dependent chains than one would.
  set_row(factors, width, [&](int64_t i) { return head.log_decay(load(factors + i)); });
  set_row(decay, width, [&](int64_t i) { return load(decay + i) + load(factors + i); });
  set_row(factors, width, [&](int64_t i) { return exp(load(factors + i)); });
  if (width == 1) fill_row(factors, key_size, factors[0]);
}

// Row j of Kr holds k_j decayed up to step i. Rows past i hold zeros, whose scores are never read.
// This work needs no memory, so the next chunk is fetched meanwhile.
void Chunk::score(const Head& head, int64_t next_step) {
  for (int i = 0; i < rows; ++i) {
    head.prefetch(next_step + i);
    for (int j = i; i % kScoreColumns == 0 && j < i + kScoreColumns; ++j) fill_row(kr[j], key_size, 0);
    const float *d_i = d[i], *q_i = q[i], *e_i = e[i];
    const int64_t size = key_size;
    for (int first = 0; first < i; first += kScoreColumns) {
      const Matrix earlier = kr.from(first);
      Vec reads[kScoreColumns] = {}, erasures[kScoreColumns] = {};
      for (int64_t c = 0; c < size; c += kLanes) {
        const Vec factor = load(d_i + c), query = load(q_i + c), eraser = load(e_i + c);
#pragma GCC unroll 4
        for (int j = 0; j < kScoreColumns; ++j) {
          const Vec key = load(earlier[j] + c) * factor;
          store(earlier[j] + c, key);
          reads[j] += query * key;
          erasures[j] -= eraser * key;
        }
      }
#pragma GCC unroll 4
      for (int j = 0; j < kScoreColumns; ++j) {
        p[i][first + j] = sum(reads[j]);
        minus_a[i][first + j] = sum(erasures[j]);
      }
    }
    std::copy_n(k[i], padded(size), kr[i]);
    p[i][i] = dot(q_i, k[i], size);
  }
}

void Chunk::prepare(const Head& head, int64_t done, int64_t most) {
  const int64_t first = head.begin + done;
  rows = static_cast<int>(std::min({int64_t{kChunk}, most, head.end - first}));
  fill_row(decay, key_size, 0);
  for (int i = 0; i < rows; ++i) {
    steps[i] = head.params.steps.at(first + i, static_cast<int>(head.index));
    read_step(head, i);
    read_decay(head, i);
  }
  // From the sum of the logs, since the rounding of factors near 1 would build up over a long sequence.
  set_row(decay, head.gate_width(), [&](int64_t c) { return exp(load(decay + c)); });
  if (head.gate_width() == 1) fill_row(decay, key_size, decay[0]);

  for (int64_t c = 0; c < key_size; c += kLanes) {
    Vec since_start = splat(1);
    for (int i = 0; i < rows; ++i) {
      const Vec eraser = load(b[i] + c) * load(k[i] + c);
      since_start *= load(d[i] + c);
      store(e[i] + c, eraser);
      store(qg_eg[i] + c, load(q[i] + c) * since_start);
      store(qg_eg[rows + i] + c, eraser * since_start);
    }
  }
  score(head, first + kChunk);
}

void Chunk::solve(Matrix state, bool with_output, bool with_values) const {
  const int64_t width = with_values ? value_size : key_size;
  const int skipped = with_output ? 0 : rows;
  multiply(results_.from(skipped), plain(qg_eg.from(skipped)), state, {2 * rows - skipped, key_size, width});
  for (int i = 0; i < rows; ++i) {
    float* row = u()[i];
    const float *w_i = w[i], *v_i = v[i];
    set_row(row, width,
            [=](int64_t c) { return (with_values ? load(w_i + c) * load(v_i + c) : Vec{}) - load(row + c); });
    add_rows(row, minus_a[i], 1, u(), i, width);
    if (with_output) add_rows(o()[i], p[i], 1, u(), i + 1, width);
  }
}

void Chunk::advance(Matrix state, bool with_values) const {
  multiply(state, transposed(kr), u(), {key_size, rows, with_values ? value_size : key_size}, decay);
}

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
