// Moves a lane's part of a state between registers and the caller's tensor.
#pragma once

#include "device/delta_rule/rows.cuh"

namespace verglas::gpu::delta_rule {

/// States as lines along the axis that is stored last.
struct States {
  States() = default;
  States(const TensorView& x, bool v_first, int64_t shift = 0)
      : rows(x, shift), lines(x ? static_cast<int>(x.shape[2]) : 0), v_first(v_first) {}

  Rows rows;
  int lines = 0;
  bool v_first = false;
};

/// A lane's quads: `Groups` groups, `KeyStep` keys apart, each with a quad from `Lines` lines that are `LineStep`
/// apart.
template <int Groups, int KeyStep, int Lines, int LineStep>
class Window {
 public:
  using Quads = Quad[Groups][Lines];

  /// The first quad starts at `channel` of `line`. A negative slot, and whatever lies outside the state, reads as zero.
  /// The states lie `shift` bytes further on than `states` says.
  __device__ Window(const States& states, int64_t slot, int head, int line, int channel, int64_t shift = 0)
      : rows_(states.rows),
        first_(rows_.row(slot, head, line) + shift),
        line_bytes_(LineStep * rows_.stride(2)),
        group_bytes_(KeyStep * rows_.stride(states.v_first ? 3 : 2)),
        channel_(channel),
        lines_left_(slot >= 0 ? states.lines - line : 0),
        v_first_(states.v_first) {}

  /// Where the lines are not in aligned quads, the loop is kept rolled, and goes through local memory.
  __device__ void load(Quads& x) const {
    if (!rows_.is_in_quads()) {
      Quads copy;
      for_each_row(
          [&](int j, int l, char* row, int channel) { copy[j][l] = rows_.convert(rows_.fetch(row, channel)); });
      unrolled<Groups * Lines>([&](int n) { x[n / Lines][n % Lines] = copy[n / Lines][n % Lines]; });
    } else if (rows_.is_float32()) {
      for_each_quad([&](int j, int l, const char* at, bool inside) {
        x[j][l] = as_quad(inside ? *reinterpret_cast<const float4*>(at) : float4{});
      });
    } else {
      uint2 bits[Groups][Lines];
      for_each_quad([&](int j, int l, const char* at, bool inside) {
        bits[j][l] = inside ? *reinterpret_cast<const uint2*>(at) : uint2{};
      });
      unrolled<Groups * Lines>(
          [&](int n) { x[n / Lines][n % Lines] = unpack_quad(bits[n / Lines][n % Lines], rows_.is_float16()); });
    }
  }

  __device__ void store(const Quads& x) const {
    if (!rows_.is_in_quads()) {
      Quads copy;
      unrolled<Groups * Lines>([&](int n) { copy[n / Lines][n % Lines] = x[n / Lines][n % Lines]; });
      for_each_row([&](int j, int l, char* row, int channel) { rows_.store(row, channel, copy[j][l]); });
    } else if (rows_.is_float32()) {
      for_each_quad([&](int j, int l, char* at, bool inside) {
        if (inside) *reinterpret_cast<float4*>(at) = as_float4(x[j][l]);
      });
    } else {
      for_each_quad([&](int j, int l, char* at, bool inside) {
        if (inside) *reinterpret_cast<uint2*>(at) = pack_quad(x[j][l], rows_.is_float16());
      });
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Visit& visit) const {
    const int channels_left = rows_.width() - channel_;
    unrolled<Lines>([&](int l) {
      const int lines_left = lines_left_ - l * LineStep;
      const int keys_left = min(lines_left, channels_left) <= 0 ? 0 : v_first_ ? channels_left : lines_left;
      char* at = first_ + channel_ * rows_.stride(3) + l * line_bytes_;
      unrolled<Groups>([&](int j) { visit(j, l, at + j * group_bytes_, j * KeyStep < keys_left); });
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(const Visit& visit) const {
#pragma unroll 1
    for (int n = 0; n < Groups * Lines; ++n) {
      const int j = n / Lines, l = n % Lines, line = l * LineStep + (v_first_ ? 0 : j * KeyStep);
      visit(j, l, line < lines_left_ ? first_ + line * rows_.stride(2) : nullptr,
            channel_ + (v_first_ ? j * KeyStep : 0));
    }
  }

  const Rows& rows_;
  char* first_;
  int64_t line_bytes_, group_bytes_;
  int channel_, lines_left_;
  bool v_first_;
};

}  // namespace verglas::gpu::delta_rule
