// The sums over chunks, and over the heads of a group, that end a backward pass. Their order is fixed.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/arguments.cuh"

namespace verglas::hopper::delta_rule {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads)
    sum_parameters(const __grid_constant__ KeyInputs in, ParameterSums sums, int chunk_count, gpu::Tensor<1> d_A_log,
                   gpu::Tensor<2> d_dt_bias) {
  __shared__ float2 parts[kThreads];
  const int head = blockIdx.x, thread = threadIdx.x;
  gpu::await_previous_kernel();
  float2 sum{};
#pragma unroll 8
  for (int chunk_index = thread / sums.channels; chunk_index < chunk_count; chunk_index += kThreads / sums.channels) {
    const float2 part = sums.data[(int64_t{chunk_index} * in.v_heads + head) * sums.channels + thread % sums.channels];
    if (in.segments.chunk_at(chunk_index).size > 0) sum = {sum.x + part.x, sum.y + part.y};
  }
  const bool by_channel = d_dt_bias.strides[1] != 0;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    parts[thread] = sum;
    __syncthreads();
    if (thread < half) sum = {sum.x + parts[thread + half].x, sum.y + parts[thread + half].y};
    if (by_channel && half == sums.channels && thread < in.keys) d_dt_bias.store(d_dt_bias.offset(head, thread), sum.x);
    __syncthreads();
  }
  if (thread != 0) return;
  if (d_dt_bias && !by_channel) d_dt_bias.store(d_dt_bias.offset(head), sum.x);
  if (d_A_log) d_A_log.store(d_A_log.offset(head), sum.y);
}

__global__ void sum_groups(const __grid_constant__ KeyInputs in, gpu::Tensor<4> by_value_head,
                           gpu::Tensor<4> by_key_head) {
  const int k_heads = in.v_heads / in.group, head = blockIdx.x % k_heads, channel = threadIdx.x;
  const Chunk chunk = in.segments.chunk_at(blockIdx.x / k_heads);
#pragma unroll 8
  for (int token = chunk.begin; token < chunk.begin + chunk.size; ++token) {
    float sum = 0;
    for (int member = 0; member < in.group; ++member)
      sum += by_value_head.at(chunk.batch, token, head * in.group + member, channel);
    by_key_head.store(by_key_head.offset(chunk.batch, token, head, channel), sum);
  }
}

}  // namespace

void launch_parameter_gradients(const KeyInputs& in, ParameterSums sums, int chunk_count, const gpu::Tensor<1>& d_A_log,
                                const gpu::Tensor<2>& d_dt_bias, const Call& call) {
  gpu::launch(sum_parameters, {.blocks = dim3(in.v_heads), .threads = kThreads, .starts_early = true}, call, in, sums,
              chunk_count, d_A_log, d_dt_bias);
}

void launch_group_sums(const KeyInputs& in, const TensorView& by_value_head, const TensorView& by_key_head,
                       int chunk_count, const Call& call) {
  gpu::launch(sum_groups, {.blocks = dim3(chunk_count * (in.v_heads / in.group)), .threads = in.keys}, call, in,
              gpu::Tensor<4>(by_value_head), gpu::Tensor<4>(by_key_head));
}

}  // namespace verglas::hopper::delta_rule
