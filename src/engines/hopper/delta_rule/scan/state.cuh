// A consumer's part of the state, held in wgmma accumulators: 64 rows of the transpose S', which is V x K.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// For a second rounding of the state. It differs from `gpu::pack` by `satfinite`. Otherwise ptxas would merge the two,
/// and it has no registers to keep the first alive.
template <class T>
__device__ uint32_t pack_again(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, gpu::bf16>) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <int KeyTiles>
class StateSlice {
 public:
  /// The fragments along K. Each is one K step of an MMA that reads the state.
  static constexpr int kSteps = KeyTiles * kFragments;

  float acc[8 * kSteps];

  /// `first_value` is this warp's first row.
  __device__ explicit StateSlice(int first_value) : first_value_(first_value) {}

  /// Elements past the matrix's K or V are zero, and so are all if it is absent.
  __device__ void load(const StateMatrix& matrix) {
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) acc[i] = 0;
    with_elements(matrix, [&](float& sum, auto stored) { sum = matrix.widen(stored); });
  }

  __device__ void store(const StateMatrix& matrix) {
    with_elements(matrix, [&](float sum, auto& stored) { matrix.narrow(sum, stored); });
  }

  /// Sets the state to [0 | I], where the identity starts at value channel `zeros`.
  __device__ void set_identity(int zeros) {
    int diagonal = first_value_ + row_of(0) - zeros - column_of(0);
    gpu::make_opaque(diagonal);
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) acc[i] = diagonal + i / 2 % 2 * 8 == i / 4 * 8 + i % 2 ? 1 : 0;
  }

  /// Rounds the state to T, 16 keys at a time, and calls `issue(fragment, step)` to start the MMAs that read each
  /// fragment. They are committed in batches, so that at most half of the rounded state takes up registers.
  /// `Again` is for a second GEMM in one step.
  template <class T, bool Again = false, class Issue>
  __device__ void multiply(Issue issue) const {
    // Nothing is in flight, but ptxas cannot see that across a loop, and would serialise the batches.
    wgmma_wait<0>();
#pragma unroll
    for (int first = 0; first < kSteps; first += 2) {
      if (first >= 4) wgmma_wait<1>();
      Fragment rounded[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float low = acc[8 * first + 2 * i], high = acc[8 * first + 2 * i + 1];
        rounded[i / 4][i % 4] = Again ? pack_again<T>(low, high) : gpu::pack<T>(low, high);
      }
      wgmma_fence(rounded);
      issue(rounded[0], first);
      issue(rounded[1], first + 1);
      wgmma_commit();
    }
  }

  /// Starts to add x times the chunk's `keys`, in MMAs of at most 128 keys.
  template <class T>
  __device__ void accumulate(const FragmentRow& x, const SmemTile* keys) {
    constexpr int kTiles = std::min(KeyTiles, kHeadTiles);
    using Part = float[8 * kFragments * kTiles];
#pragma unroll
    for (int i = 0; i < KeyTiles / kTiles; ++i)
      hopper::multiply<T>(reinterpret_cast<Part*>(acc)[i], x, keys + i * kTiles, true);
  }

 private:
  template <class Visit>
  __device__ void with_elements(const StateMatrix& matrix, Visit visit) {
    // This keeps the addresses from being computed before the scan's mainloop.
    const int lane = gpu::opaque_thread_index() % 32, column = lane % 4 * 2;
    const auto as = [&](auto* data) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int value = first_value_ + lane / 4 + 8 * row;
        const int keys = value < matrix.values ? matrix.keys - column : 0;
        auto* element = data + value * matrix.value_stride + column * matrix.key_stride;
#pragma unroll
        for (int key = 0; key < kSteps * kFragmentSize; key += 8, element += 8 * matrix.key_stride) {
          if (key < keys) visit(acc[key / 2 + 2 * row], element[0]);
          if (key + 1 < keys) visit(acc[key / 2 + 2 * row + 1], element[matrix.key_stride]);
        }
      }
    };
    if (matrix.dtype == DType::float32) as(static_cast<float*>(matrix.data));
    if (matrix.dtype == DType::bfloat16 || matrix.dtype == DType::float16) as(static_cast<uint16_t*>(matrix.data));
  }

  int first_value_;
};

}  // namespace verglas::hopper::delta_rule
