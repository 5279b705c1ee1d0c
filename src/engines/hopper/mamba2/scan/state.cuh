// One slice's state, in a warpgroup's accumulators: 64 channels of the head as rows, by N columns.
#pragma once

#include "device/unroll.cuh"
#include "device/vector.cuh"
#include "engines/hopper/mamba2/scan/shared.cuh"
#include "engines/hopper/tile/core_matrices.cuh"

namespace verglas::hopper::mamba2::scan {

template <int Tiles>
struct State {
  /// One MMA of the update covers a part.
  static constexpr int kPartTiles = std::min(Tiles, 2), kParts = Tiles / kPartTiles, kPartSize = 32 * kPartTiles;

  float parts[kParts][kPartSize];

  /// Element e of fragment j.
  __device__ float& at(int j, int e) { return parts[(8 * j + e) / kPartSize][(8 * j + e) % kPartSize]; }

  __device__ void clear() {
    gpu::unrolled<32 * Tiles>([&](int i) { at(0, i) = 0; });
  }
  __device__ void scale(float factor) {
    gpu::unrolled<32 * Tiles>([&](int i) { at(0, i) *= factor; });
  }

  __device__ void fence() {
    for (auto& part : parts) fence_operand(part);
  }

  /// S += factor subsplit. That is in the order of the registers, so that all its loads are in flight at once.
  __device__ void add_subsplit(const float4* subsplit, float factor) {
    gpu::unrolled<8 * Tiles>([&](int i) {
      const auto quad = gpu::Vector<float>::load(subsplit + i * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads);
      gpu::unrolled<4>([&](int e) { at(0, 4 * i + e) = fmaf(quad[e], factor, at(0, 4 * i + e)); });
    });
  }

  __device__ void store_subsplit(float4* subsplit) {
    gpu::unrolled<8 * Tiles>([&](int i) {
      subsplit[i * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads] = {at(0, 4 * i), at(0, 4 * i + 1),
                                                                           at(0, 4 * i + 2), at(0, 4 * i + 3)};
    });
  }

  /// Elements past P or N stay as they are.
  __device__ void load(const gpu::Tensor<4>& states, int index, const Extents& sizes, const Slice& slice) {
    for_each_pair(states, index, sizes, slice, []<class T>(T* pair, float& low, float& high) {
      float2 values;
      if constexpr (sizeof(T) == 4) {
        values = *reinterpret_cast<const float2*>(pair);
      } else {
        values = gpu::unpack<T>(*reinterpret_cast<const uint32_t*>(pair));
      }
      low = values.x, high = values.y;
    });
  }

  /// This and `save` multiply the state by `factor`.
  __device__ void store(const gpu::Tensor<4>& states, int index, const Extents& sizes, const Slice& slice,
                        float factor) {
    for_each_pair(states, index, sizes, slice, [&]<class T>(T* pair, float low, float high) {
      low *= factor, high *= factor;
      if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float2*>(pair) = {low, high};
      } else {
        *reinterpret_cast<uint32_t*>(pair) = gpu::pack<T>(low, high);
      }
    });
  }

  /// Saves the state for the backward pass, as core matrices in bfloat16. `count` is the number of tiles to store,
  /// which is 3 if the fourth is padding.
  __device__ void save(gpu::bf16* tiles, int count, float factor) {
    gpu::unrolled<kFragments * Tiles>([&](int j) {
      Fragment rounded;
      round_fragment<gpu::bf16>(rounded, [&](int e) { return at(j, e) * factor; });
      auto& tile = reinterpret_cast<CoreMatrices<kTile, kTile>*>(tiles)[j / kFragments];
      if (j / kFragments < 3 || count > 3) tile.store(threadIdx.x / 32 % 4, j % kFragments, rounded);
    });
  }

 private:
  template <class Visit>
  __device__ void for_each_pair(const gpu::Tensor<4>& states, int index, const Extents& sizes, const Slice& slice,
                                const Visit& visit) {
    // Opaque, or the addresses would be computed before the mainloop and kept in registers.
    const uint32_t thread = gpu::opaque_thread_index();
    const int row = slice.channel + thread / 32 % 4 * kFragmentSize + thread % 32 / 4;
    const int64_t first = states.offset(index, slice.head, row) + slice.column + thread % 4 * 2;
    gpu::with_float_type(states.dtype, [&]<class T>(T) {
      gpu::unrolled<2>([&](int half) {
        if (row + 8 * half >= sizes.head_size) return;
        T* line = states.as<T>() + first + 8 * half * states.strides[2];
        gpu::unrolled<8 * Tiles>([&](int i) {
          if (slice.column + 8 * i < sizes.state_size)
            visit(line + 8 * i, at(0, 4 * i + 2 * half), at(0, 4 * i + 2 * half + 1));
        });
      });
    });
  }
};

}  // namespace verglas::hopper::mamba2::scan
