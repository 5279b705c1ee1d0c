// 64 x 64 matrices in shared memory and their products, for a block of eight warps.
//
// A matrix is held in bfloat16. In a float16 or float32 call it has a second plane with what that rounding lost, and
// each MMA becomes three. So the kernels are compiled once, whatever the dtype.
#pragma once

#include "device/mamba2/prepared.cuh"
#include "device/mma.cuh"
#include "device/unroll.cuh"
#include "device/vector.cuh"

namespace verglas::cuda_engine::mamba2 {

using namespace gpu::mamba2;
using gpu::bf16, gpu::unrolled;

constexpr int kThreads = 256;

/// A thread's part of a 64 x 64 result, of which its warp has 16 rows and 32 columns.
struct Accumulators {
  static constexpr int kSize = 16;

  float values[kSize / 4][4] = {};

  __device__ float& operator[](int i) { return values[i / 4][i % 4]; }
  __device__ static int first_row() { return threadIdx.x / 32 % 4 * 16; }
  __device__ static int first_column() { return threadIdx.x / 128 * 32; }
  /// Which of its two rows element i is in.
  __device__ static int half(int i) { return i / 2 % 2; }
  __device__ static int row(int i) { return first_row() + threadIdx.x % 32 / 4 + half(i) * 8; }
  __device__ static int column(int i) { return first_column() + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }
};

template <class Body>
__device__ __forceinline__ void each_element(Body body) {
  unrolled<Accumulators::kSize>(body);
}

/// A [*,*,*,*] tensor whose last axis gives a matrix its columns.
struct Matrices : gpu::Tensor<4> {
  int width = 0;
  bool is_in_vectors = false;

  Matrices() = default;
  explicit Matrices(const TensorView& x)
      : Tensor(x),
        width(x ? static_cast<int>(x.shape[3]) : 0),
        is_in_vectors(x && size_of(x.dtype) == 2 && gpu::is_in_vectors(x)) {}
};

/// Where a matrix lies in a [B,T,heads,width] tensor. It is zero past `rows` and past the width.
struct Window {
  int batch, token, rows, head, column;
};

/// A thread's two groups of eight elements of a matrix, on their way from global memory. Nothing waits for whole
/// vectors until they are read, so the loads of several matrices overlap.
class Incoming {
 public:
  static constexpr int kGroups = kTile * kTile / 8 / kThreads;

  __device__ static int row(int group) { return (group * kThreads + threadIdx.x) / 8; }
  __device__ static int column() { return threadIdx.x % 8 * 8; }

  __device__ Incoming(const Matrices& x, const Window& at) : x_(x), count_(x.width - at.column - column()) {
    unrolled<kGroups>([&](int i) {
      start(i, row(i) < at.rows, x.offset(at.batch, at.token + row(i), at.head, at.column + column()));
    });
  }
  /// A tile of saved states, or zeros unless it `exists`.
  __device__ Incoming(const Matrices& saved, int64_t tile, bool exists) : x_(saved), count_(8) {
    unrolled<kGroups>([&](int i) { start(i, exists, tile + (row(i) / 8 * kTile + column() + row(i) % 8) * 8); });
  }

  __device__ void read(float (&values)[8], int i) const {
    if (!x_.is_in_vectors) {
      unrolled<8>([&](int e) { values[e] = exists_[i] && e < count_ ? x_.load(offsets_[i] + e * x_.strides[3]) : 0; });
    } else if (x_.dtype == DType::bfloat16) {
      unrolled<8>([&](int e) { values[e] = vectors_[i][e]; });
    } else {
      unrolled<8>([&](int e) { values[e] = reinterpret_cast<const gpu::Vector<gpu::fp16>&>(vectors_[i])[e]; });
    }
  }

 private:
  __device__ void start(int i, bool exists, int64_t offset) {
    exists_[i] = exists && count_ > 0, offsets_[i] = offset;
    if (x_.is_in_vectors && exists_[i]) vectors_[i] = gpu::Vector<bf16>::load(x_.as<bf16>() + offset);
  }

  const Matrices& x_;
  int count_;
  bool exists_[kGroups];
  int64_t offsets_[kGroups];
  gpu::Vector<bf16> vectors_[kGroups] = {};
};

class Tile {
 public:
  static constexpr int bytes(bool has_two_planes) { return (has_two_planes ? 2 : 1) * kPlane * sizeof(bf16); }

  /// The block's tile number `index`.
  __device__ Tile(int index, bool has_two_planes) : has_two_planes_(has_two_planes) {
    extern __shared__ __align__(gpu::kVectorBytes) std::byte memory[];
    data_ = reinterpret_cast<bf16*>(memory + index * bytes(has_two_planes));
  }

  /// Multiplies each row by `factor(row)`.
  template <class Factor>
  __device__ void fill(const Incoming& from, const Factor& factor) const {
    unrolled<Incoming::kGroups>([&](int i) {
      float values[8];
      from.read(values, i);
      const float scale = factor(Incoming::row(i));
      bf16* target = data_ + Incoming::row(i) * kPitch + Incoming::column();
      const auto high = gpu::Vector<bf16>::of([&](int e) { return values[e] * scale; });
      high.store(target);
      if (has_two_planes_)
        gpu::Vector<bf16>::of([&](int e) { return values[e] * scale - high[e]; }).store(target + kPlane);
    });
  }
  __device__ void fill(const Incoming& from) const {
    fill(from, [](int /*row*/) { return 1.0F; });
  }

  __device__ void fill(Accumulators& from) const {
    unrolled<Accumulators::kSize / 2>([&](int pair) {
      const int i = 2 * pair;
      auto* target = reinterpret_cast<uint32_t*>(data_ + Accumulators::row(i) * kPitch + Accumulators::column(i));
      const float2 high = gpu::unpack<bf16>(*target = gpu::pack<bf16>(from[i], from[i + 1]));
      if (has_two_planes_) target[kPlane / 2] = gpu::pack<bf16>(from[i] - high.x, from[i + 1] - high.y);
    });
  }

  /// The element in the place of accumulator i.
  __device__ float at(int i) const {
    const bf16* high = data_ + Accumulators::row(i) * kPitch + Accumulators::column(i);
    return static_cast<float>(*high) + (has_two_planes_ ? static_cast<float>(high[kPlane]) : 0);
  }

  /// acc += a b', where `TransposedA` and `TransposedB` say that the tile holds the transpose of a or of b.
  template <bool TransposedA = false, bool TransposedB = false>
  __device__ static void multiply(Accumulators& acc, const Tile& a, const Tile& b) {
#pragma unroll 1
    for (int term = 0; term < (a.has_two_planes_ ? 3 : 1); ++term) {
#pragma unroll
      for (int k = 0; k < kTile; k += 16) {
        uint32_t left[4], right[4];
        a.load<TransposedA>(left, term == 1, Accumulators::first_row(), k);
        unrolled<2>([&](int j) {
          b.load<TransposedB>(right, term == 2, Accumulators::first_column() + 16 * j, k);
          gpu::mma_16x8x16<bf16>(acc.values[2 * j], left, right[0], right[2]);
          gpu::mma_16x8x16<bf16>(acc.values[2 * j + 1], left, right[1], right[3]);
        });
      }
    }
  }

 private:
  /// The padding spreads eight rows over all banks.
  static constexpr int kPitch = kTile + 8, kPlane = kTile * kPitch;

  template <bool Transposed>
  __device__ void load(uint32_t (&fragment)[4], bool low, int row, int column) const {
    const int lane = threadIdx.x % 32;
    row += lane / 8 % 2 * 8, column += lane / 16 * 8;
    const int offset = Transposed ? (column + lane % 8) * kPitch + row : (row + lane % 8) * kPitch + column;
    gpu::ldmatrix<Transposed>(fragment, gpu::shared_address(data_ + (low ? kPlane : 0) + offset));
  }

  bf16* data_;
  bool has_two_planes_;
};

/// Copies a head's gates of the tokens `run`, which lie in one chunk, to shared memory.
__device__ inline void copy_gates(Gates& to, const Gates* of_span, const Span& span, int chunk, Run run) {
  if (span.has_resets) {
    if (threadIdx.x / 32 == chunk) to.gather(of_span, run);
  } else if (const unsigned i = threadIdx.x - chunk * kThreads / 2; i < sizeof(Gates) / sizeof(float)) {
    reinterpret_cast<float*>(&to)[i] = reinterpret_cast<const float*>(of_span + chunk)[i];
  }
}

/// x[at] = acc, but for what is outside the window.
__device__ inline void store(const Matrices& x, const Window& at, Accumulators& acc) {
  const int64_t first =
      x.offset(at.batch, at.token + Accumulators::row(0), at.head, at.column + Accumulators::column(0));
  gpu::with_float_type(x.dtype, [&]<class T>(T) {
    each_element([&](int i) {
      const int64_t offset = first + Accumulators::half(i) * 8 * x.strides[1] + (i / 4 * 8 + i % 2) * x.strides[3];
      if (Accumulators::row(i) < at.rows && at.column + Accumulators::column(i) < x.width)
        x.as<T>()[offset] = static_cast<T>(acc[i]);
    });
  });
}

}  // namespace verglas::cuda_engine::mamba2
