// The vectorised norm kernels' grid-stride loop over rows. A group of threads shares each row. A thread owns the same
// two 16-byte vectors in every row, so the weights and their gradients stay in its registers.
#pragma once

#include <optional>

#include "device/prefetch.cuh"
#include "engines/cuda/norm/row_grid.cuh"

namespace verglas::cuda_engine::norms {

using gpu::Vector;

constexpr int kMostThreads = 512, kVectors = 2;

/// The stages of each thread's cp.async pipeline. Once the memory's latency is hidden, more bytes in flight slow a
/// kernel down. So the gated backward pass, which reads the most tensors, has one stage fewer.
constexpr int kStages = 3, kGatedBackwardStages = 2;

struct Schedule {
  RowGrid rows;
  /// The stride from one row of a group to its next.
  Place step;
  /// The rows that each group visits. Some of the last may not exist.
  int iterations;
  int vectors, row_threads;
  gpu::Grid grid;
};

struct Pace {
  int stages = kStages;
  /// The size of a persistent grid, whose blocks take many rows, which keeps the partial sums few. Without it each
  /// block takes only a few rows, so that memory is traversed in order.
  std::optional<int> threads_per_sm{};
  /// The stride between a thread's rows is a multiple of this, so that they all have the same weights.
  int64_t weight_groups = 1;
};

/// The first input is x. Inputs and outputs may be absent.
std::variant<Schedule, Refusal> schedule_rows(std::initializer_list<TensorSpec> inputs,
                                              std::initializer_list<TensorSpec> outputs, const DeviceInfo& device,
                                              const Pace& pace);

/// Takes a thread through its rows, with the `Inputs` of the next ones in flight.
template <class T, int Inputs, int Stages = kStages>
class RowLoop {
 public:
  static constexpr int kSize = Vector<T>::kSize;

  __device__ RowLoop(const Schedule& schedule, const Rows* inputs)
      : schedule_(schedule),
        inputs_(inputs),
        queue_(blockDim.x, Inputs * kVectors),
        member_(threadIdx.x % schedule.row_threads) {
    current_ = ahead_ = schedule.rows.place_of(first_row());
    for (int i = 0; i < queue_.kAhead; ++i) request();
  }

  /// Calls `visit()` with each row's inputs ready. All threads make the same number of calls.
  template <class Visit>
  __device__ void for_each_row(const Visit& visit) {
#pragma unroll 1
    for (int iteration = 0; iteration < schedule_.iterations; ++iteration) {
      request();
      queue_.advance();
      visit();
      step(current_);
    }
  }

  __device__ unsigned first_row() const { return (blockIdx.x * blockDim.x + threadIdx.x) / schedule_.row_threads; }
  __device__ int column(int vector) const { return (member_ + vector * schedule_.row_threads) * kSize; }
  __device__ bool has_column(int vector) const { return column(vector) < schedule_.vectors * kSize; }
  __device__ bool has(int vector) const { return exists(current_) && has_column(vector); }

  /// Zero where there is no such vector.
  __device__ Vector<T> read(int input, int vector) const {
    return has(vector) ? queue_.read(input * kVectors + vector) : Vector<T>{};
  }
  __device__ void write(const Rows& output, int vector, const Vector<T>& values) const {
    if (has(vector)) values.store(output.at<T>(current_) + column(vector));
  }

  __device__ void load_weights(float (&w)[kVectors][kSize], const Formula& formula) const {
    const int64_t first = formula.groups > 1
                              ? int64_t{first_row() % static_cast<unsigned>(formula.groups)} * schedule_.vectors * kSize
                              : 0;
    gpu::with_float_type(formula.weight.dtype, [&]<class W>(W) {
      const W* weights = formula.weight.as<W>() + formula.weight.offset(first);
#pragma unroll
      for (int i = 0; i < kVectors * kSize; ++i) {
        const int64_t offset = formula.weight.offset(column(i / kSize) + i % kSize);
        const W value = formula.weight && has_column(i / kSize) ? weights[offset] : W{};
        w[i / kSize][i % kSize] = static_cast<float>(value) + formula.weight_offset;
      }
    });
  }

 private:
  __device__ bool exists(const Place& row) const { return row.outer < schedule_.rows.size.outer; }

  __device__ void step(Place& row) const {
    row = {row.outer + schedule_.step.outer, row.inner + schedule_.step.inner};
    if (row.inner >= schedule_.rows.size.inner) row = {row.outer + 1, row.inner - schedule_.rows.size.inner};
  }

  __device__ void request() {
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
      const T* source = inputs_[input].at<T>(ahead_);
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        if (exists(ahead_) && has_column(vector)) queue_.request(input * kVectors + vector, source + column(vector));
      }
    }
    queue_.commit();
    step(ahead_);
  }

  const Schedule& schedule_;
  const Rows* inputs_;
  gpu::Prefetcher<Vector<T>, Stages> queue_;
  int member_;
  Place current_, ahead_;
};

}  // namespace verglas::cuda_engine::norms
