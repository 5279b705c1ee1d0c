// The sizes of a Mamba-2 call and the steps of its tokens, as kernel arguments.
#pragma once

#include "device/cp_async.cuh"
#include "device/math.cuh"
#include "device/tensor.cuh"
#include "ops/mamba2/sizes.h"

namespace verglas::gpu::mamba2 {

using mamba::kSpan, mamba::kTile;

/// `mamba::Sizes` in 32 bits.
struct Extents {
  int tokens, sequences, heads, head_size, groups, state_size;
  int heads_per_group, row_tiles, column_tiles, spans, spans_per_row;

  Extents() = default;
  explicit Extents(const mamba::Sizes& s)
      : tokens(s.tokens),
        sequences(s.sequences),
        heads(s.heads),
        head_size(s.head_size),
        groups(s.groups),
        state_size(s.state_size),
        heads_per_group(s.heads_per_group()),
        row_tiles(s.row_tiles()),
        column_tiles(s.column_tiles()),
        spans(s.spans()),
        spans_per_row(s.spans_per_row()) {}

  /// How many spans the tokens fill, if no sequence ends within one.
  __host__ __device__ int full_spans() const { return ceil_div(tokens, kSpan); }
  /// A slice is 64 channels of one head, and so 64 rows of its state. Slices are independent in a scan.
  __host__ __device__ int slices_per_group() const { return heads_per_group * row_tiles; }
};

/// The bits of an element whose dtype is known at run time. Nothing waits for the load until `value` is called, so
/// several can be in flight.
struct Fetched {
  uint32_t bits = 0;

  /// Zero for an absent tensor.
  __device__ float value(DType dtype) const {
    const float half = unpack<fp16>(bits).x, other = __uint_as_float(bits << (dtype == DType::bfloat16 ? 16 : 0));
    return dtype == DType::float16 ? half : other;
  }
};

/// The elements of a float tensor along one axis.
class Line {
 public:
  template <int Rank>
  __device__ Line(const Tensor<Rank>& x, int64_t first, int axis = Rank - 1)
      : bytes_(!x                          ? 0
               : x.dtype == DType::float32 ? 4
                                           : 2),
        first_(x.template as<std::byte>() + first * bytes_),
        step_(x.strides[axis] * bytes_) {}

  __device__ Fetched operator[](int i) const {
    Fetched x;
    if (bytes_ == 4) x.bits = *reinterpret_cast<const uint32_t*>(first_ + i * step_);
    if (bytes_ == 2) x.bits = *reinterpret_cast<const uint16_t*>(first_ + i * step_);
    return x;
  }
  __device__ void prefetch(int i) const {
    if (bytes_ > 0) prefetch_to_l2(first_ + i * step_);
  }

 private:
  int bytes_;
  const std::byte* first_;
  int64_t step_;
};

/// Where exp2 is zero. A lower log decay would cost the sums after it their precision.
constexpr float kLeastLog2Decay = -128;

struct Step {
  /// d, its derivative by dt, and log2 of the decay.
  float size, slope, log2_decay;

  /// Then the log decay has no gradient.
  __device__ bool forgets() const { return log2_decay == kLeastLog2Decay; }
};

struct Steps {
  Tensor<3> dt;
  Tensor<1> rates, biases;
  Tensor<2> seq_idx;
  float least, most;
  bool has_softplus, rates_are_logs;

  Steps() = default;
  Steps(const Mamba2& op, const Mamba2::Inputs<TensorView>& in)
      : dt(in.dt),
        rates(in.A),
        biases(in.dt_bias),
        seq_idx(in.seq_idx),
        least(static_cast<float>(op.dt_min.value_or(-INFINITY))),
        most(static_cast<float>(op.dt_max.value_or(INFINITY))),
        has_softplus(op.dt_softplus),
        rates_are_logs(op.A_is_log) {}

  /// A and dt_bias.
  struct Head {
    float rate, bias;
  };
  __device__ Head head(int index) const {
    const Fetched rate = Line(rates, 0)[index], bias = Line(biases, 0)[index];
    const float given = rate.value(rates.dtype);
    return {rates_are_logs ? -expf(given) : given, bias.value(biases.dtype)};
  }

  /// A head's dt, by token.
  __device__ Line inputs(int batch, int head) const { return {dt, dt.offset(batch, 0, head), 1}; }

  __device__ Step step(Head head, Fetched input) const {
    const float raw = input.value(dt.dtype) + head.bias, positive = softplus(raw), rise = sigmoid(raw);
    const float free = has_softplus ? positive : raw, size = free < least ? least : free > most ? most : free;
    const float log2_decay = kLog2E * head.rate * size;
    return {size,
            free < least || free > most ? 0
            : has_softplus              ? rise
                                        : 1,
            log2_decay < kLeastLog2Decay ? kLeastLog2Decay : log2_decay};
  }

  /// Whether `seq_idx` changes at a token.
  __device__ bool starts_anew(int batch, int token) const {
    return seq_idx && token > 0 && seq_idx.index_at(batch, token) != seq_idx.index_at(batch, token - 1);
  }
};

}  // namespace verglas::gpu::mamba2
