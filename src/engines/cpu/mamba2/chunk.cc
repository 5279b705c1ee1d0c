#include "engines/cpu/mamba2/chunk.h"

#include "engines/cpu/simd/rows.h"

namespace verglas::cpu::VERGLAS_ISA::mamba2 {

Chunk::Chunk(WorkspaceAllocator& allocator, const mamba::Sizes& sizes)
    : head_size(sizes.head_size),
      state_size(sizes.state_size),
      x(allocator, kChunk, head_size),
      b(allocator, kChunk, state_size),
      c(allocator, kChunk, state_size),
      y(allocator, kChunk, head_size),
      z(allocator, kChunk, head_size),
      scaled(allocator, kChunk, head_size),
      skip(allocator, 1, head_size),
      c_transposed(allocator, state_size, kChunk),
      w_transposed(allocator, kChunk, kChunk),
      y_transposed(allocator, head_size, kChunk),
      scores(allocator, kChunk, kChunk),
      keep_(allocator.allocate<float>(padded(head_size))) {}

void Chunk::select(const Task& task, int64_t done, int most) {
  batch = task.tokens.batch, first = task.tokens.begin + done;
  starts_anew = task.starts_anew(done);
  const int64_t limit = std::min({int64_t{most}, kChunk - done % kChunk, task.length() - done});
  for (rows = 1; rows < limit && !task.starts_anew(done + rows);) ++rows;
  read(b, task.in.B, task.group);
}

void Chunk::compute_steps(const Task& task, int64_t head) {
  const auto& [op, in] = std::tie(task.op, task.in);
  const auto bias = static_cast<float>(in.dt_bias ? host::at(in.dt_bias, head) : 0);
  const auto least = static_cast<float>(op.dt_min.value_or(-INFINITY)),
             most = static_cast<float>(op.dt_max.value_or(INFINITY));
  load_row(steps, in.dt, host::offset_of(in.dt, batch, first, head), in.dt.strides[1], rows);
  for (int i = 0; i < rows; i += kLanes) {
    const Vec raw = load(steps + i) + bias, size = op.dt_softplus ? softplus(raw) : raw;
    const Vec slope = op.dt_softplus ? sigmoid(raw) : splat(1);
    store(slopes + i, (size < least) | (size > most) ? Vec{} : slope);
    store(steps + i, at_most(at_least(size, least), most));
  }
}

void Chunk::select_head(const Task& task, int64_t head) {
  read(x, task.in.x, head);
  fill_row(skip[0], head_size, 0);
  if (const TensorView& d = task.in.D)
    load_row(skip[0], d, host::offset_of(d, head), d.rank() == 2 ? d.strides[1] : 0, head_size);
  compute_steps(task, head);
  const auto rate = static_cast<float>(mamba::rate_of(task.op, task.in.A, head));
  float sum = 0, terms[kChunk] = {};
  for (int i = 0; i < rows; ++i) {
    const bool forgets = rate * steps[i] < kLeastLogDecay;
    resets[i] = forgets || (i == 0 && starts_anew);
    terms[i] = forgets ? kLeastLogDecay : rate * steps[i];
    log_decays[i] = sum += terms[i];
  }
  set_row(decays, rows, [&](int64_t i) { return exp(load(terms + i)); });
  set_row(from_start, rows, [&](int64_t i) { return exp(load(log_decays + i)); });
  set_row(to_end, rows, [&](int64_t i) { return exp(sum - load(log_decays + i)); });
  set_row(weights, rows, [&](int64_t i) { return load(to_end + i) * load(steps + i); });
}

void Chunk::read(Matrix to, const TensorView& from, int64_t head_or_group) const {
  for (int i = 0; i < rows; ++i) {
    prefetch_row(from, batch, first + i + kChunk, head_or_group);
    read_row(to[i], from, batch, first + i, head_or_group);
  }
}

void Chunk::write(Matrix from, const TensorView& to, int64_t head) const {
  for (int i = 0; i < rows; ++i) write_row(from[i], to, batch, first + i, head);
}

void Chunk::apply_gate(Matrix values, const TensorView& gate, int64_t head) const {
  if (!gate) return;
  read(z, gate, head);
  for (int i = 0; i < rows; ++i)
    set_row(values[i], head_size,
            [&](int64_t p) { return load(values[i] + p) * load(z[i] + p) * sigmoid(load(z[i] + p)); });
}

void Chunk::advance(Matrix state, Matrix values, const float* factors, Matrix keys) const {
  for (int i = 0; i < rows; ++i)
    set_row(scaled[i], head_size, [&](int64_t p) { return factors[i] * load(values[i] + p); });
  fill_row(keep_, head_size, from_start[rows - 1]);
  multiply(state, transposed(scaled), keys, {head_size, rows, state_size}, keep_);
}

void Chunk::add_within_chunk(Matrix values, const float* factors) const {
  for (int64_t p = 0; p < head_size; ++p)
    set_row(y_transposed[p], rows, [&](int64_t i) { return load(y_transposed[p] + i) * load(factors + i); });
  fill_row(keep_, head_size, 1);
  multiply(y_transposed, transposed(values), scores, {head_size, rows, rows}, keep_);
  for (int i = 0; i < rows; ++i) store(y[i] + padded(head_size) - kLanes, Vec{});
  transpose(y, y_transposed, head_size, rows);
}

void Chunk::prepare_y() const {
  transpose(c_transposed, c, rows, state_size);
  multiply(w_transposed, plain(b), c_transposed, {rows, state_size, rows});
}

void Chunk::compute_y(Matrix state) const {
  multiply(y_transposed, plain(state), c_transposed, {head_size, state_size, rows});
  for (int j = 0; j < rows; ++j) {
    set_row(scores[j], rows, [&](int64_t i) {
      return load(w_transposed[j] + i) * exp(load(log_decays + i) - log_decays[j]) * steps[j];
    });
    std::fill_n(scores[j], j, 0.0F);
  }
  add_within_chunk(x, from_start);
  for (int i = 0; i < rows; ++i)
    set_row(y[i], head_size, [&](int64_t p) { return load(y[i] + p) + load(skip[0] + p) * load(x[i] + p); });
}

void Chunk::recur(Matrix state) const {
  for (int i = 0; i < rows; ++i) {
    for (int64_t p = 0; p < head_size; ++p) {
      const float update = steps[i] * x[i][p];
      set_row(state[p], state_size,
              [&](int64_t j) { return decays[i] * load(state[p] + j) + update * load(b[i] + j); });
      y[i][p] = dot(state[p], c[i], state_size) + skip[0][p] * x[i][p];
    }
  }
}

}  // namespace verglas::cpu::VERGLAS_ISA::mamba2
