// The mbarriers of a pipeline in shared memory, and the arithmetic of their phases. The stages' data is the kernel's.
//
// Step n of a mainloop uses stage n % Stages, in phase n / Stages of that stage's barriers:
//
//   producer   producer_acquire(n), fill the stage, producer_commit(n) or let TMA complete full[n]
//   consumer   consumer_wait(n), use the stage, consumer_release(n)
#pragma once

#include "engines/hopper/ptx/barrier.cuh"

namespace verglas::hopper {

/// A position in a pipeline. A step's number converts to it. A mainloop that cannot afford the division keeps one and
/// advances it.
template <int Stages>
struct PipelineState {
  int index = 0, phase = 0;

  PipelineState() = default;
  __device__ PipelineState(unsigned step) : index(step % Stages), phase(step / Stages) {}

  __device__ void advance() {
    if (++index == Stages) index = 0, ++phase;
  }
};

/// One event of each step, such as the end of a load. A pipeline has two, and a kernel may add more.
template <int Stages>
class StageBarriers {
 public:
  using State = PipelineState<Stages>;

  __device__ void init(int arrivals) {
    for (Barrier& barrier : barriers_) barrier.init(arrivals);
  }
  __device__ Barrier& at_stage(int index) { return barriers_[index]; }
  __device__ Barrier& operator[](State state) { return barriers_[state.index]; }
  __device__ void wait(State state) const { barriers_[state.index].wait(state.phase); }
  /// Waits for the event of the last step that used this stage, if there was one.
  __device__ void wait_for_last_use(State state) const { barriers_[state.index].wait(state.phase - 1); }

 private:
  Barrier barriers_[Stages];
};

template <int Stages>
struct Pipeline {
  using State = PipelineState<Stages>;

  StageBarriers<Stages> full, empty;

  /// Takes the arrivals that fill a stage, and those that release it.
  __device__ void init(int producers, int consumers) {
    full.init(producers);
    empty.init(consumers);
  }
  __device__ void producer_acquire(State state) const { empty.wait_for_last_use(state); }
  __device__ void producer_commit(State state) { full[state].arrive(); }
  __device__ void consumer_wait(State state) const { full.wait(state); }
  __device__ void consumer_release(State state) { empty[state].arrive(); }
  /// For whoever goes on with a step after its consumers, to store its results or to reuse its memory.
  __device__ void wait_until_released(State state) const { empty.wait(state); }
};

}  // namespace verglas::hopper
