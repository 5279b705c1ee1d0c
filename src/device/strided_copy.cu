#include "device/flat_grid.cuh"
#include "device/strided_copy.h"
#include "device/unroll.cuh"
#include "device/vector.cuh"

namespace verglas::gpu {
namespace {

// Strides are in elements.
struct Axis {
  int64_t size = 1, source = 0, target = 0;
};

struct Offsets {
  int64_t source = 0, target = 0;
};

struct Params {
  const void* source;
  void* target;
  /// The target's contiguous axis, and in a transposition the axis with the source's smallest stride.
  Axis inner, across;
  /// The other axes, the target's fastest first.
  Axis outer[Dims::kMaxRank];
  int outer_rank;

  __device__ Offsets offsets_of(int64_t index) const {
    Offsets at;
#pragma unroll 1
    for (int axis = 0; axis < outer_rank; ++axis) {
      const int64_t rest = axis + 1 < outer_rank ? index / outer[axis].size : 0, i = index - rest * outer[axis].size;
      at = {at.source + i * outer[axis].source, at.target + i * outer[axis].target};
      index = rest;
    }
    return at;
  }
};

// Sixteen bytes of a line. They move in one access if the line is contiguous and aligned there, and holds all of them.
// `left` counts the line's elements from the given address on, and may be negative.
template <class Bits>
struct Vector {
  static constexpr int kSize = kVectorBytes / sizeof(Bits);
  uint4 words;

  template <class Element>
  __device__ static Vector of(const Element& element) {
    const auto word = [&](int i) -> uint32_t {
      return kSize == 4 ? element(i) : __byte_perm(element(2 * i), element(2 * i + 1), 0x5410);
    };
    return {{word(0), word(1), word(2), word(3)}};
  }

  __device__ static Vector load(const Bits* source, int64_t stride, int64_t left) {
    if (left < kSize) return of([&](int i) { return i < left ? source[i * stride] : Bits{}; });
    if (stride == 0) return of([value = *source](int) { return value; });
    if (stride != 1) return of([&](int i) { return source[i * stride]; });
    if (is_aligned(source)) return {*reinterpret_cast<const uint4*>(source)};
    return of([&](int i) { return source[i]; });
  }

  __device__ void store(Bits* target, int64_t left) const {
    if (left >= kSize && is_aligned(target)) return __stwb(reinterpret_cast<uint4*>(target), words);
    const uint32_t all[4] = {words.x, words.y, words.z, words.w};
    unrolled<kSize>([&](int i) {
      if (i < left) target[i] = static_cast<Bits>(kSize == 4 ? all[i % 4] : all[i / 2] >> i % 2 * 16);
    });
  }

  __device__ static bool is_aligned(const Bits* address) {
    return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
  }
};

constexpr int kVectorsPerThread = 4;

// `threads_per_line` threads take the vectors of a line in turn.
template <class Bits>
__global__ void __launch_bounds__(kFlatThreads)
    copy_lines(const __grid_constant__ Params a, int64_t lines, int64_t threads_per_line) {
  const int64_t line = thread_index() / threads_per_line;
  if (line >= lines) return;
  const Offsets at = a.offsets_of(line);
  const auto first = [&](int n) { return (thread_index() + (n - line) * threads_per_line) * Vector<Bits>::kSize; };
  Vector<Bits> loaded[kVectorsPerThread];
  unrolled<kVectorsPerThread>([&](int n) {
    const Bits* source = static_cast<const Bits*>(a.source) + at.source + first(n) * a.inner.source;
    loaded[n] = Vector<Bits>::load(source, a.inner.source, a.inner.size - first(n));
  });
  unrolled<kVectorsPerThread>(
      [&](int n) { loaded[n].store(static_cast<Bits*>(a.target) + at.target + first(n), a.inner.size - first(n)); });
}

constexpr int kTileVectors = 8, kTileThreads = 128;

// A block transposes a square tile whose lines are 128 bytes long. In shared memory the vectors of a line are swizzled,
// so that neither lines nor columns have bank conflicts.
template <class Bits>
__global__ void __launch_bounds__(kTileThreads) transpose_tiles(const __grid_constant__ Params a) {
  constexpr int kSize = Vector<Bits>::kSize, kSide = kTileVectors * kSize, kLines = kTileThreads / kTileVectors;
  __shared__ Vector<Bits> tile[kSide][kTileVectors];
  const auto inner_tiles = static_cast<unsigned>(ceil_div(a.inner.size, kSide));
  const auto across_tiles = static_cast<unsigned>(ceil_div(a.across.size, kSide));
  const int64_t inner = int64_t{blockIdx.x % inner_tiles} * kSide;
  const int64_t across = int64_t{blockIdx.x / inner_tiles % across_tiles} * kSide;
  const Offsets at = a.offsets_of(blockIdx.x / inner_tiles / across_tiles);
  const int vector = threadIdx.x % kTileVectors, first_line = threadIdx.x / kTileVectors;

  Vector<Bits> loaded[kSide / kLines];
  unrolled<kSide / kLines>([&](int n) {
    const int64_t i = inner + first_line + n * kLines, j = across + vector * kSize;
    const Bits* source = static_cast<const Bits*>(a.source) + at.source + i * a.inner.source + j * a.across.source;
    loaded[n] = Vector<Bits>::load(source, a.across.source, i < a.inner.size ? a.across.size - j : 0);
  });
  unrolled<kSide / kLines>([&](int n) {
    const int line = first_line + n * kLines;
    tile[line][vector ^ line / kSize] = loaded[n];
  });
  __syncthreads();
  unrolled<kSide / kLines>([&](int n) {
    const int column = first_line + n * kLines;
    const int64_t i = inner + vector * kSize, j = across + column;
    if (j >= a.across.size) return;
    const auto x = Vector<Bits>::of([&](int k) {
      return reinterpret_cast<const Bits*>(&tile[vector * kSize + k][column / kSize ^ vector])[column % kSize];
    });
    x.store(static_cast<Bits*>(a.target) + at.target + j * a.across.target + i, a.inner.size - i);
  });
}

// The target's fastest first. Axes of size 1 are dropped, and those that one stride steps through are merged.
std::vector<Axis> merged_axes(const TensorSpec& source, const TensorSpec& target) {
  std::vector<Axis> axes;
  for (int axis = 0; axis < source.rank(); ++axis) {
    if (source.shape[axis] > 1) axes.push_back({source.shape[axis], source.strides[axis], target.strides[axis]});
  }
  std::ranges::sort(axes, {}, &Axis::target);
  std::vector<Axis> merged;
  for (const Axis& axis : axes) {
    if (!merged.empty() && axis.source == merged.back().source * merged.back().size) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  return merged.empty() ? std::vector<Axis>(1) : merged;
}

// The axis along which the source is best read, which is the first unless another has a smaller stride and is long
// enough to fill a good part of a tile.
size_t axis_to_read_along(const std::vector<Axis>& axes) {
  constexpr int64_t kLeastSize = 8;
  size_t best = 0;
  for (size_t i = 1; i < axes.size(); ++i) {
    const int64_t stride = std::abs(axes[i].source);
    if (stride != 0 && stride < std::abs(axes[best].source) && axes[i].size >= kLeastSize) best = i;
  }
  return best;
}

template <class Bits>
void copy_as(const Call& call, const TensorView& source, const TensorView& target) {
  const std::vector<Axis> axes = merged_axes(source, target);
  const size_t across = axis_to_read_along(axes);
  Params a{.source = source.data, .target = target.data, .inner = axes[0], .across = axes[across]};
  int64_t outer = 1;
  for (size_t i = 1; i < axes.size(); ++i) {
    if (i == across) continue;
    a.outer[a.outer_rank++] = axes[i];
    outer *= axes[i].size;
  }
  constexpr int kSize = Vector<Bits>::kSize, kSide = kTileVectors * kSize;
  if (across == 0) {
    // An even number, so that neighbouring threads write whole sectors of 32 bytes.
    const int64_t threads_per_line = 2 * ceil_div(a.inner.size, 2 * kVectorsPerThread * kSize);
    return launch(copy_lines<Bits>, flat_grid(outer * threads_per_line), call, a, outer, threads_per_line);
  }
  const int64_t tiles = outer * ceil_div(a.inner.size, kSide) * ceil_div(a.across.size, kSide);
  launch(transpose_tiles<Bits>, {.blocks = dim3(tiles), .threads = kTileThreads}, call, a);
}

}  // namespace

void strided_copy(const Call& call, const TensorView& source, const TensorView& target) {
  if (source.elements() == 0) return;
  (size_of(source.dtype) == 2 ? copy_as<uint16_t> : copy_as<uint32_t>)(call, source, target);
}

}  // namespace verglas::gpu
