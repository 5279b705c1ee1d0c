// What the roles of the matmul kernel share: the ring of steps between them.
#pragma once

#include "engines/hopper/matmul/jobs.cuh"
#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper::gemm {

__device__ inline void sync_consumers() { sync_threads(1, kConsumers); }

template <class Operands>
struct Shared {
  static constexpr int kSlots = Operands::kSlots;

  struct Slot {
    alignas(1024) std::byte w[2][Operands::kHalfBytes];
    alignas(1024) std::byte x[Operands::kTokens * Operands::kTokenBytes];
  } slots[kSlots];
  typename Operands::template Results<Operands::kTokens> results;
  typename Operands::Extra extras[kSlots];
  Barrier full[kSlots], empty[kSlots];
  JobQueue jobs;
};

/// One role's position in the ring.
template <class Operands>
class Cursor {
 public:
  __device__ Cursor(Shared<Operands>& shared, const Arguments& args) : shared_(shared), args_(args) {}

  /// A consumer calls this for each job. What it finds then holds no register through an epilogue.
  __device__ void prepare_releases() {
    const uint32_t thread = gpu::forgotten_thread();
    first_empty_ = address_in_block(shared_.empty, thread & (args_.cluster - 1));
    tells_ = thread % 32 < args_.cluster;
  }

  __device__ int index() const { return index_; }
  __device__ auto& slot() const { return shared_.slots[index_]; }
  /// As an operand of wgmma. The shuffle keeps the compiler from finding the address anew at each use.
  __device__ auto first_slot() const {
    return SharedOperand<Major::k>{
        static_cast<uint32_t>(uniform(SharedOperand<Major::k>::at(shared_address(shared_.slots)).low))};
  }
  __device__ auto& extra() const { return shared_.extras[index_]; }
  __device__ Barrier& full() const { return shared_.full[index_]; }

  __device__ void wait_until_full() const {
    full().wait(lap_);
    // Gathered rows come by cp.async, which is not in the proxy that wgmma reads through.
    if (args_.tokens) fence_for_async_readers();
  }
  __device__ void wait_until_empty() const { shared_.empty[index_].wait(lap_ - 1); }
  /// Each consumer warp tells every block that writes into the slot. This takes no branch, since in some loops the
  /// tensor cores wait for it.
  __device__ void release(int index, bool when = true) const {
    __syncwarp();
    arrive_at(first_empty_ + index * sizeof(Barrier), when && tells_);
  }
  /// Gives the index that it leaves.
  __device__ int advance() {
    const int left = index_;
    if (++index_ == Operands::kSlots) index_ = 0, ++lap_;
    return left;
  }
  /// For a consumer that has no use for these steps.
  __device__ void pass_over(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      full().wait(lap_);
      release(advance());
    }
  }

 private:
  Shared<Operands>& shared_;
  const Arguments& args_;
  uint32_t first_empty_ = 0;
  bool tells_ = false;
  int index_ = 0, lap_ = 0;
};

/// The first N / 2 of a slab's sums, which are those of N tokens.
template <int N, int Count>
__device__ __forceinline__ auto& sums_of(float (&sums)[Count]) {
  return reinterpret_cast<float (&)[N / 2]>(sums);
}

}  // namespace verglas::hopper::gemm
