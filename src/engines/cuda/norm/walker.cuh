// How the norm's fast kernels share out rows. A team of threads takes every so-manyth row, and each of its threads the
// same two packs of each, so that weights and their gradients stay in registers.
#pragma once

#include <optional>

#include "device/prefetch.cuh"
#include "engines/cuda/norm/row_grid.cuh"

namespace verglas::cuda_engine::norms {

using gpu::Pack;

constexpr int kMostThreads = 512, kPacks = 2;

/// The rows that a team has in its queue. More bytes in flight than hide the memory's latency only slow a pass down, so
/// the gated backward pass, which reads the most tensors, has one fewer.
constexpr int kStages = 3, kGatedBackwardStages = 2;

struct Schedule {
  RowGrid rows;
  /// From one row of a team to its next.
  Place step;
  /// The rows that each team visits; some of the last may not exist.
  int rounds;
  int packs, team;
  gpu::Grid grid;
};

struct Pace {
  int stages = kStages;
  /// The size of a grid whose blocks take many rows, which keeps partial sums few. Without it blocks are short, which
  /// sweeps memory in order.
  std::optional<int> threads_per_sm{};
};

/// The first input is x. Inputs and outputs may be absent.
std::variant<Schedule, Refusal> schedule_rows(std::initializer_list<TensorSpec> inputs,
                                              std::initializer_list<TensorSpec> outputs, const DeviceInfo& device,
                                              const Pace& pace);

/// Takes a thread through its rows, with the `Inputs` of the next ones in flight.
template <class T, int Inputs, int Stages = kStages>
class Walker {
 public:
  static constexpr int kSize = Pack<T>::kSize;

  __device__ Walker(const Schedule& schedule, const Rows* inputs)
      : schedule_(schedule),
        inputs_(inputs),
        queue_(blockDim.x, Inputs * kPacks),
        member_(threadIdx.x % schedule.team) {
    const unsigned row = (blockIdx.x * blockDim.x + threadIdx.x) / schedule.team;
    current_ = ahead_ = schedule.rows.place_of(row);
    for (int i = 0; i < queue_.kAhead; ++i) request();
  }

  /// Calls `visit()` with each row's inputs ready. All threads make the same number of calls.
  template <class Visit>
  __device__ void for_each_row(const Visit& visit) {
#pragma unroll 1
    for (int round = 0; round < schedule_.rounds; ++round) {
      request();
      queue_.advance();
      visit();
      step(current_);
    }
  }

  __device__ int column(int pack) const { return (member_ + pack * schedule_.team) * kSize; }
  __device__ bool has_column(int pack) const { return column(pack) < schedule_.packs * kSize; }
  __device__ bool has(int pack) const { return exists(current_) && has_column(pack); }

  /// Zero where there is no such pack.
  __device__ Pack<T> read(int input, int pack) const {
    return has(pack) ? queue_.read(input * kPacks + pack) : Pack<T>{};
  }
  __device__ void write(const Rows& output, int pack, const Pack<T>& values) const {
    if (has(pack)) values.store(output.at<T>(current_) + column(pack));
  }

  __device__ void load_weights(float (&w)[kPacks][kSize], const Formula& formula) const {
    gpu::with_float_type(formula.weight.dtype, [&]<class W>(W) {
#pragma unroll
      for (int i = 0; i < kPacks * kSize; ++i) {
        const int64_t offset = formula.weight.offset(column(i / kSize) + i % kSize);
        const W value = formula.weight && has_column(i / kSize) ? formula.weight.as<W>()[offset] : W{};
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
      for (int pack = 0; pack < kPacks; ++pack) {
        if (exists(ahead_) && has_column(pack)) queue_.request(input * kPacks + pack, source + column(pack));
      }
    }
    queue_.commit();
    step(ahead_);
  }

  const Schedule& schedule_;
  const Rows* inputs_;
  gpu::Prefetcher<Pack<T>, Stages> queue_;
  int member_;
  Place current_, ahead_;
};

}  // namespace verglas::cuda_engine::norms
