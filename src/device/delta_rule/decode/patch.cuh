// A thread's part of a state: one quad from each of a few consecutive lines.
#pragma once

#include "device/delta_rule/decode/token.cuh"
#include "device/delta_rule/rows.cuh"
#include "device/opaque.cuh"

namespace verglas::gpu::delta_rule::decode {

__device__ inline Quad quad_at(const float* x) { return as_quad(*reinterpret_cast<const float4*>(x)); }

/// `Wide` states are float32, and the others have 16 bits.
template <bool Wide, bool VFirst>
class Patch {
 public:
  __device__ Patch(const Shape& s, const Place& at) { place(s, at); }

  /// Finds the thread's part. A loop may call it again, so that the result takes no registers in between.
  __device__ void place(const Shape& s, const Place& at) {
    const uint32_t across = VFirst ? 32 : s.tiling.line_threads, group = at.thread / across;
    line_ = kLines * group, channel_ = 4 * (at.thread - across * group);
    lines_ = channel_ < (VFirst ? s.keys : at.columns) ? (VFirst ? at.columns : s.keys) - line_ : 0;
  }

  static constexpr int kMostParts = VFirst ? 1 : kMostKeys / kLines;
  /// How many partial sums `read` leaves for each value.
  __host__ __device__ static int parts(const Shape& s) { return VFirst ? 1 : (s.keys + kLines - 1) / kLines; }

  __device__ void make_place_opaque() { make_opaque(line_, channel_, lines_); }

  /// Computes the address of the state to fetch. A negative slot gives a state of zeros.
  __device__ void aim(const Lines& from, int slot, const Place& at) { source_ = first_line(from, slot, at); }

  __device__ void prefetch(const Lines& from) const {
    for_each_line(from, source_, [](int, const char* line) { prefetch_to_l2(line); });
  }

  /// The patch is not usable before `unpack`, which waits for the loads.
  __device__ void fetch(const Lines& from) {
    unrolled<kLines>([&](int i) { s_[i] = {}; });
    for_each_line(from, source_, [&](int i, const char* line) {
      const Bits bits = __ldcg(reinterpret_cast<const Bits*>(line));
      if constexpr (Wide) {
        s_[i] = as_quad(bits);
      } else {
        s_[i][0] = __uint_as_float(bits.x), s_[i][2] = __uint_as_float(bits.y);
      }
    });
  }

  __device__ void unpack(const Shape& s) {
    if constexpr (!Wide) {
      unrolled<kLines>([&](int i) {
        s_[i] = unpack_quad({__float_as_uint(s_[i][0]), __float_as_uint(s_[i][2])}, s.state_dtype == DType::float16);
      });
    }
  }

  __device__ void store(const Shape& s, const Lines& to, int slot, const Place& at) const {
    for_each_line(to, first_line(to, slot, at), [&](int i, char* line) {
      if constexpr (Wide) {
        // Nothing reads it before the next step, so L2 may drop it first.
        __stcs(reinterpret_cast<Bits*>(line), as_float4(s_[i]));
      } else {
        *reinterpret_cast<Bits*>(line) = pack_quad(s_[i], s.state_dtype == DType::float16);
      }
    });
  }

  /// S' eraser and S' query, into `sums`, which is [parts][2][columns].
  __device__ void read(const Vectors& x, float* sums, int columns) const {
    if constexpr (VFirst) {
      if (line_ >= columns) return;
      const Quad eraser = quad_at(x.eraser + channel_), query = quad_at(x.query + channel_);
      float own[2 * kLines] = {};
      unrolled<4 * kLines>([&](int n) {
        const int i = n / 4, j = n % 4;
        own[i] += s_[i][j] * eraser[j], own[kLines + i] += s_[i][j] * query[j];
      });
      const float sum = scattered_sum(own);
      const int lane = threadIdx.x % 32, i = lane % 16 * kLines / 16;
      if (lane % (16 / kLines) == 0 && line_ + i < columns) sums[lane / 16 * columns + line_ + i] = sum;
    } else if (lines_ > 0) {
      Quad erased{}, output{};
      unrolled<kLines / 4>([&](int n) {
        const Quad eraser = quad_at(x.eraser + line_ + 4 * n), query = quad_at(x.query + line_ + 4 * n);
        unrolled<16>([&](int m) {
          const int i = m / 4, j = m % 4;
          erased[j] += s_[4 * n + i][j] * eraser[i], output[j] += s_[4 * n + i][j] * query[i];
        });
      });
      float* part = sums + line_ / kLines * 2 * columns + channel_;
      *reinterpret_cast<float4*>(part) = as_float4(erased);
      *reinterpret_cast<float4*>(part + columns) = as_float4(output);
    }
  }

  /// S <- diag(decay) S + key update'.
  __device__ void update(const Vectors& x) {
    if (lines_ <= 0) return;
    unrolled<kLines / 4>([&](int n) {
      const int line = line_ + 4 * n, key_at = VFirst ? channel_ : line;
      const Quad decay = quad_at(x.decay + key_at), key = quad_at(x.key + key_at);
      const Quad update = quad_at(x.update + (VFirst ? line : channel_));
      unrolled<16>([&](int m) {
        const int i = m / 4, j = m % 4, k = VFirst ? j : i, v = VFirst ? i : j;
        s_[4 * n + i][j] = fmaf(key[k], update[v], decay[k] * s_[4 * n + i][j]);
      });
    });
  }

 private:
  using Bits = std::conditional_t<Wide, float4, uint2>;

  // Null where there is no state.
  __device__ char* first_line(const Lines& x, int slot, const Place& at) const {
    if (slot < 0 || x.data == nullptr) return nullptr;
    const int line = line_ + (VFirst ? at.first_column : 0), channel = channel_ + (VFirst ? 0 : at.first_column);
    return x.data + slot * x.slot_stride + (int64_t{at.head} * x.head_stride + int64_t{line} * x.line_stride) +
           channel * (sizeof(Bits) / 4);
  }

  template <class Visit>
  __device__ void for_each_line(const Lines& x, char* first, const Visit& visit) const {
    if (first == nullptr) return;
    const int64_t stride = x.line_stride;
    if (lines_ >= kLines) {
      unrolled<kLines>([&](int i) { visit(i, first + i * stride); });
    } else {
      unrolled<kLines - 1>([&](int i) {
        if (i < lines_) visit(i, first + i * stride);
      });
    }
  }

  /// The patch's first element, within the block's tile.
  int line_, channel_;
  /// How many lines the tile has from `line_` on, or 0 if `channel_` is past the end of a line.
  int lines_;
  char* source_ = nullptr;
  Quad s_[kLines];
};

}  // namespace verglas::gpu::delta_rule::decode
