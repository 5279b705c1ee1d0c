// From a strip's accumulators to the rows of its choices.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/moe/shared.cuh"

namespace verglas::hopper::few_tokens {

/// Adds up a group's accumulators, in the order of its members. Returns whether this warp has the total. Each group
/// gives it to another member, so that the epilogues are spread over the schedulers.
__device__ __forceinline__ bool add_members(const Partition& p, Shared& shared, const SplitKGroup& group, Run<4>& acc) {
  if (p.group_size == 1) return true;
  const int size = p.group_size;
  float4* partials = shared.partials[group.index * size] + threadIdx.x % 32;
  named_barrier_sync(1 + group.index, 32 * size);
  partials[32 * group.member] = {acc[0], acc[1], acc[2], acc[3]};
  named_barrier_sync(1 + group.index, 32 * size);
  if (group.member != (group.index * size / 4 & (size - 1))) return false;
  acc = {};
#pragma unroll 1
  for (int member = 0; member < size; member += 2) {
    const float4 a = partials[32 * member], b = partials[32 * member + 32];
    acc[0] += a.x + b.x, acc[1] += a.y + b.y, acc[2] += a.z + b.z, acc[3] += a.w + b.w;
  }
  return true;
}

/// `x` has two tokens of the lane's first row of the weights, and then of its second. The routing weight multiplies the
/// activation, and the second GEMM's bias.
template <class T>
__device__ __forceinline__ void finish_strip(const Params& a, Run<4> x, const Routing::Tile& tile, int strip,
                                             const RowFactors* factors) {
  const int quad = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const StripRows rows(a, strip, quad);
  const float probs[2] = {factors[2 * q].prob, factors[2 * q + 1].prob};
  unrolled<4>(
      [&](int i) { x[i] *= factors->scales[2 * (rows.first + i / 2 * rows.distance) >= static_cast<int>(a.w.rows)]; });
  if (a.bias) {
    const float biases[2] = {a.bias.at(tile.expert, rows.first), a.bias.at(tile.expert, rows.first + rows.distance)};
    unrolled<4>([&](int i) { x[i] = fmaf(a.is_up ? 1 : probs[i % 2], biases[i / 2], x[i]); });
  }
  if (a.is_up) {
    round_run(std::is_same_v<T, gpu::bf16> ? DType::bfloat16 : DType::float16, x);
    if (a.is_gated()) {
      activate_run(a.options, Run<2>{{x[0], x[1]}}, Run<2>{{x[2], x[3]}},
                   [&](int i, const Activated<float>& activated) { x[i] = probs[i] * activated.y; });
    } else {
      with_ungated_formula(a.options, [&]<class Formula>(Formula) VERGLAS_INLINED {
        unrolled<4>([&](int i) { x[i] = probs[i % 2] * Formula::template of<FastMath>(a.options, x[i], 0.0F).y; });
      });
    }
  }
  // Once they are transposed, a lane has two adjacent columns of one token in each half.
  std::byte* row = a.y.data + factors[quad].choice * a.y.row_stride;
  auto* first = reinterpret_cast<float*>(row + 2 * strip * a.strip.width) + q;
  const auto store = [&](int half, bool when) {
    gpu::store_if(when, first + 4 * half, float_of(gpu::transpose_8x8(gpu::pack<T>(x[2 * half], x[2 * half + 1]))));
  };
  store(0, quad < tile.rows);
  store(1, quad < tile.rows && !a.is_gated() && rows.distance != 0);
}

}  // namespace verglas::hopper::few_tokens
