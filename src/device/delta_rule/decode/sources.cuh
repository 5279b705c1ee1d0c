// Where the tiled decode kernel gets q, k and v.
//
// For a sequence, and then for each token, a source finds its addresses and later issues its loads. `unpack` waits for
// those of the sequence, and `arrive`, which the whole block calls, for those of a token. `close` comes last.
#pragma once

#include "device/delta_rule/decode/token.cuh"

namespace verglas::gpu::delta_rule::decode {

/// Loads q, k and v from memory.
class Given {
 public:
  static constexpr int kThreads = kMostThreads;

  __device__ void aim_sequence(const Arguments&, const Place&, const Task&) {}
  __device__ void fetch_sequence(const Arguments&) {}
  __device__ void unpack(const Arguments&) {}
  __device__ void close(const Arguments&, const Place&, const Task&, bool) const {}

  __device__ void aim_token(const Arguments& a, const Place& at, int batch, int token) {
    q_ = k_ = v_ = {};
    if (at.warp_has_keys())
      q_.address = a.q.at(batch, token, at.q_head, at.key(a)), k_.address = a.k.at(batch, token, at.k_head, at.key(a));
    if (at.warp_has_values()) v_.address = a.v.at(batch, token, at.head, at.column());
  }

  __device__ void prefetch(const Arguments& a, const Place& at) const {
    if (at.warp_has_keys()) q_.prefetch(a.q), k_.prefetch(a.k);
    if (at.warp_has_values()) v_.prefetch(a.v);
  }

  __device__ void fetch_token(const Arguments& a, const Place& at) {
    if (at.warp_has_keys()) q_.fetch(a.q), k_.fetch(a.k);
    if (at.warp_has_values()) v_.fetch(a.v);
  }

  __device__ Qkv arrive(const Arguments& a, const Place& at, bool) const {
    const bool has_key = at.thread < a.keys;
    return {has_key ? a.q.value(q_.bits) : 0, has_key ? a.k.value(k_.bits) : 0, a.v.value(v_.bits)};
  }

 private:
  Element q_, k_, v_;
};

/// From the convolution, with a thread for each channel of the head: kMostKeys for q, as many for k, then those for v.
/// Every block of a cluster reads the history of q and k, so the first stores the new one only after a cluster barrier.
class Convolved {
 public:
  static constexpr int kThreads = kMostConvolvingThreads;

  __device__ void aim_sequence(const Arguments& a, const Place& at, const Task& task) {
    const Convolution& c = a.convolution;
    const int i = at.thread % kMostKeys, value = at.thread - 2 * kMostKeys;
    if (value < 0 && i < a.keys)
      channel_ = (at.thread < kMostKeys ? c.firsts[0] : c.firsts[1]) + at.k_head * a.keys + i;
    if (value >= 0 && value < a.values) channel_ = c.firsts[2] + at.head * a.values + value;
    if (channel_ < 0) return;
    bias_.address = c.bias.at(0, 0, channel_, 0);
    newest_tap_ = c.weight.at(0, 0, channel_, c.width - 1);
    if (task.resumes && c.before.slot) newest_input_ = c.before.at(task.slot, channel_, c.state_length - 1);
  }

  __device__ void fetch_sequence(const Arguments& a) {
    const Convolution& c = a.convolution;
    if (channel_ < 0) return;
    bias_.fetch(c.bias);
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      if (age < c.width) taps_[age] = __uint_as_float(c.weight.fetch(newest_tap_ - age * c.weight.strides[3]));
      if (newest_input_ != nullptr && age < c.state_length)
        inputs_[age] = __uint_as_float(c.before.slot.fetch(newest_input_ - age * c.before.slot.strides[3]));
    }
  }

  __device__ void unpack(const Arguments& a) {
    for (float& tap : taps_) tap = a.convolution.weight.value(__float_as_uint(tap));
    for (float& input : inputs_) input = a.convolution.before.slot.value(__float_as_uint(input));
  }

  __device__ void aim_token(const Arguments& a, const Place&, int batch, int token) {
    x_.address = a.convolution.x.at(batch, token, channel_, 0);
  }

  __device__ void prefetch(const Arguments& a, const Place& at) const {
    if (channel_ < 0 || at.thread % 4 != 0) return;
    prefetch_to_l2(x_.address), prefetch_to_l2(newest_tap_);
    if (a.convolution.bias) prefetch_to_l2(bias_.address);
    for (int age = 0; newest_input_ != nullptr && age < a.convolution.state_length; ++age)
      prefetch_to_l2(newest_input_ - age * a.convolution.before.slot.strides[3]);
  }

  __device__ void fetch_token(const Arguments& a, const Place&) {
    if (channel_ >= 0) x_.fetch(a.convolution.x);
  }

  __device__ Qkv arrive(const Arguments& a, const Place& at, [[maybe_unused]] bool is_first) {
    __shared__ float outputs[kThreads];
    const Convolution& c = a.convolution;
    float sum = c.bias.value(bias_.bits);
#pragma unroll
    for (int age = kMostTaps - 1; age >= 0; --age) {
      inputs_[age] = age > 0 ? inputs_[age - 1] : c.x.value(x_.bits);
      if (age < c.width) sum = fmaf(taps_[age], inputs_[age], sum);
    }
    outputs[at.thread] = c.x.rounded(c.silu ? silu(sum) : sum);
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    // The history is in registers by now, and no write needs ordering.
    if (is_first && a.k_group > 1) __cluster_barrier_arrive_relaxed();
#endif
    const int i = at.thread % kMostKeys;
    return {outputs[i], outputs[kMostKeys + i], at.has_value() ? outputs[2 * kMostKeys + at.thread] : 0};
  }

  __device__ void close(const Arguments& a, const Place& at, const Task& task, [[maybe_unused]] bool had_tokens) const {
    const Convolution& c = a.convolution;
#if __CUDA_ARCH__ >= 900
    if (had_tokens && a.k_group > 1) __cluster_barrier_wait();
#endif
    const bool is_first_block = at.head == at.k_head * a.k_group;
    if (channel_ < 0 || !c.after.slot || (at.thread < 2 * kMostKeys && !is_first_block)) return;
#pragma unroll
    for (int age = 0; age < kMostTaps; ++age) {
      if (age < c.state_length)
        c.after.slot.store(c.after.at(task.slot, channel_, c.state_length - 1 - age), inputs_[age]);
    }
  }

 private:
  /// Negative for a thread that has none.
  int channel_ = -1;
  Element x_, bias_;
  const char *newest_tap_ = nullptr, *newest_input_ = nullptr;
  /// By age, the newest first. Until `unpack` they hold the bits that were loaded.
  float inputs_[kMostTaps] = {}, taps_[kMostTaps] = {};
};

}  // namespace verglas::gpu::delta_rule::decode
