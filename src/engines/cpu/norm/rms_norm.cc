// RMS norm. A task is a run of rows, and each row passes through float32 scratch.
#include <cmath>

#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"
#include "engines/cpu/simd/rows.h"
#include "engines/cpu/simd/vector.h"
#include "ops/norm/rows.h"

namespace verglas::cpu::VERGLAS_ISA {
namespace {

// The partition depends on the shape alone, so the weight's gradient has the same bits on any number of threads.
struct Partition {
  int64_t rows, width, pitch, groups, rows_each, tasks;

  Partition(const TensorSpec& x, int64_t weight_groups)
      : rows(rms::row_count(x)), width(x.shape[-1]), pitch(padded(width)), groups(weight_groups) {
    constexpr int64_t kLeastElements = 1 << 15, kMostTasks = 256;
    rows_each = std::max({kLeastElements / std::max<int64_t>(width, 1), (rows + kMostTasks - 1) / kMostTasks, groups});
    tasks = (rows + rows_each - 1) / rows_each;
  }
};

// The rows of a thread's scratch. Their padding is zero, and stays so.
enum Buffer : uint8_t { kWeight, kX, kGate, kAddend, kDy, kOpening, kBuffers };

template <class O>
class Task {
 public:
  Task(const O& op, const Partition& partition, const TensorView& weight, float* scratch)
      : op_(op), partition_(partition), weight_(weight), scratch_(scratch) {
    std::fill_n(scratch, kBuffers * partition.pitch, 0.0F);
    if (!weight) std::fill_n((*this)[kWeight], partition.width, 1.0F);
  }

  void read_weight(int64_t group) const {
    if (!weight_) return;
    load_row((*this)[kWeight], weight_, group * partition_.width * weight_.strides[0], weight_.strides[0],
             partition_.width);
    for (int64_t i = 0; op_.zero_centered && i < partition_.width; ++i) (*this)[kWeight][i] += 1;
  }

  bool gates_first() const { return !op_.norm_before_gate; }

  float* operator[](Buffer buffer) const { return scratch_ + buffer * partition_.pitch; }

  void read(Buffer buffer, const TensorView& x, int64_t row) const {
    if (x) load_row((*this)[buffer], x, rms::row_offset(x, row), x.strides[-1], partition_.width);
  }
  // Also clears the padding, which an infinite scale would have made NaN.
  void write(Buffer buffer, const TensorView& x, int64_t row) const {
    if (x) store_row((*this)[buffer], x, rms::row_offset(x, row), x.strides[-1], partition_.width);
    std::fill((*this)[buffer] + partition_.width, (*this)[buffer] + partition_.pitch, 0.0F);
  }

  // Calls `visit(i)` with the index of each vector of a row.
  template <class Visit>
  void each(const Visit& visit) const {
    for (int64_t i = 0, end = partition_.pitch; i < end; i += kLanes) visit(i);
  }

  float mean_product(const float* a, const float* b) const {
    Vec total{};
    each([&](int64_t i) { total += load(a + i) * load(b + i); });
    return sum(total) / static_cast<float>(partition_.width);
  }
  float scale(const float* x) const { return 1 / std::sqrt(mean_product(x, x) + static_cast<float>(op_.eps)); }

  Vec opening(Vec z) const { return op_.gate_activation == GateActivation::silu ? z * sigmoid(z) : sigmoid(z); }
  Vec slope(Vec z) const {
    return op_.gate_activation == GateActivation::silu ? silu_slope(z) : sigmoid(z) * (1.0F - sigmoid(z));
  }

 private:
  const O& op_;
  const Partition& partition_;
  const TensorView& weight_;
  float* scratch_;
};

void run_row(const Task<RmsNorm>& task, const RmsNorm::Inputs<TensorView>& in, const RmsNorm::Outputs<TensorView>& out,
             int64_t row, float* /*dweight*/) {
  float *x = task[kX], *w = task[kWeight], *z = task[kGate], *residual = task[kAddend];
  task.read(kX, in.x, row);
  task.read(kGate, in.gate, row);
  if (in.residual) {
    task.read(kAddend, in.residual, row);
    task.each([&](int64_t i) { store(x + i, load(x + i) + load(residual + i)); });
    task.write(kX, out.sum, row);
    task.read(kX, out.sum, row);
  }
  const auto apply_gate = [&](int64_t i) { store(x + i, load(x + i) * task.opening(load(z + i))); };
  if (in.gate && task.gates_first()) task.each(apply_gate);
  const float scale = task.scale(x);
  task.each([&](int64_t i) { store(x + i, load(x + i) * scale * load(w + i)); });
  if (in.gate && !task.gates_first()) task.each(apply_gate);
  task.write(kX, out.y, row);
}

void run_row(const Task<RmsNormBackward>& task, const RmsNormBackward::Inputs<TensorView>& in,
             const RmsNormBackward::Outputs<TensorView>& out, int64_t row, float* dweight) {
  float *x = task[kX], *w = task[kWeight], *z = task[kGate], *dsum = task[kAddend], *dy = task[kDy];
  task.read(kX, in.x, row);
  task.read(kGate, in.gate, row);
  task.read(kAddend, in.d_sum, row);
  task.read(kDy, in.d_y, row);
  const bool gates_first = in.gate && task.gates_first();
  float* opening = task[kOpening];
  if (gates_first) {
    task.each([&](int64_t i) {
      store(opening + i, task.opening(load(z + i)));
      store(z + i, load(x + i) * task.slope(load(z + i)));
      store(x + i, load(x + i) * load(opening + i));
    });
  }
  const float scale = task.scale(x);
  if (in.gate && !gates_first) {
    task.each([&](int64_t i) {
      const Vec gate = load(z + i), gradient = load(dy + i);
      store(z + i, load(x + i) * scale * load(w + i) * gradient * task.slope(gate));
      store(dy + i, gradient * task.opening(gate));
    });
  }
  task.each([&](int64_t i) {
    store(dweight + i, load(dweight + i) + load(x + i) * scale * load(dy + i));
    store(dy + i, load(dy + i) * load(w + i));
  });
  const float along = task.mean_product(x, dy) * scale;
  task.each([&](int64_t i) {
    const Vec through_norm = scale * (load(dy + i) - load(x + i) * scale * along);
    if (gates_first) store(z + i, load(z + i) * through_norm);
    store(dy + i, (gates_first ? through_norm * load(opening + i) : through_norm) + load(dsum + i));
  });
  if (in.gate) task.write(kGate, out.d_gate, row);
  task.write(kDy, out.d_x, row);
}

template <class O>
Decision configure(const Problem& problem) {
  constexpr bool kBackward = std::is_same_v<O, RmsNormBackward>;
  const auto operands = rms::in_groups(problem.op<O>(), problem.inputs<O>());
  const Partition partition(operands.x, rms::weight_groups(operands));
  const int64_t whole = partition.groups * partition.pitch;
  const int threads = problem.device.processors;
  // Backward has a row for the weight's gradient, and then one for each task's share of it.
  const int64_t sum_floats = kBackward ? (1 + partition.tasks) * whole : 0;
  const auto run = [=, op = problem.op<O>()](const Call& call) {
    const auto in = rms::in_groups(op, call.inputs<O>());
    const auto out = rms::in_groups(op, call.outputs<O>());
    auto* sums = reinterpret_cast<float*>(call.workspace());
    std::fill_n(sums, sum_floats, 0.0F);
    parallel_for(partition.tasks, threads, [&](int64_t number, int thread) {
      const Task<O> task(op, partition, in.weight, sums + sum_floats + thread * kBuffers * partition.pitch);
      for (int64_t row = number * partition.rows_each;
           row < std::min((number + 1) * partition.rows_each, partition.rows); ++row) {
        const int64_t group = row % partition.groups;
        if (partition.groups > 1 || row == number * partition.rows_each) task.read_weight(group);
        run_row(task, in, out, row, kBackward ? sums + (1 + number) * whole + group * partition.pitch : nullptr);
      }
    });
    if constexpr (kBackward) {
      for (int64_t part = 1; part <= partition.tasks; ++part) {
        for (int64_t i = 0; i < whole; ++i) sums[i] += sums[part * whole + i];
      }
      const int64_t stride = out.d_weight ? out.d_weight.strides[0] : 0;
      for (int64_t group = 0; out.d_weight && group < partition.groups; ++group)
        store_row(sums + group * partition.pitch, out.d_weight, group * partition.width * stride, stride,
                  partition.width);
    }
  };
  const int64_t floats = sum_floats + std::min<int64_t>(threads, partition.tasks) * kBuffers * partition.pitch;
  return Launch{.run = run, .workspace_bytes = floats * size_of(DType::float32), .detail = std::string(kIsaName)};
}

}  // namespace

void add_rms_norm(std::vector<Kernel>& kernels) {
  kernels.push_back({"rms_norm", {RmsNorm::kName}, configure<RmsNorm>});
  kernels.push_back({"rms_norm_backward", {RmsNormBackward::kName}, configure<RmsNormBackward>});
}

}  // namespace verglas::cpu::VERGLAS_ISA
