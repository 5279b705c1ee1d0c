// `seq_idx` divides a span into runs of tokens with one id. A decay of zero would keep their values apart, but not
// their NaNs. So the kernels take one run at a time, as if its tokens in each chunk were the whole chunk.
#pragma once

#include "device/mamba2/steps.cuh"

namespace verglas::gpu::mamba2 {

/// Consecutive tokens, counted from the first of their span.
struct Run {
  int begin, end;

  __device__ int size() const { return end - begin; }
  __device__ bool has(int token) const { return begin <= token && token < end; }
  __device__ Run in_chunk(int chunk) const {
    const auto within = [&](int token) { return min(max(token, chunk * kTile), (chunk + 1) * kTile); };
    return {within(begin), within(end)};
  }
  /// Where a scan enters the run, and where it leaves.
  __device__ int entry(bool reverse) const { return reverse ? end : begin; }
  __device__ int exit(bool reverse) const { return entry(!reverse); }
};

/// A bit for each token of a span, and for the token after it: whether the id changes there.
struct Resets {
  static constexpr int kWords = kSpan / 32 + 1;

  uint32_t words[kWords];
};

class Runs {
 public:
  /// Without `resets` the span is one run.
  __device__ explicit Runs(const Resets* resets) : resets_(resets) {}

  __device__ explicit operator bool() const { return resets_ != nullptr; }
  /// Whether no state, and no gradient, passes between this token and the one before.
  __device__ bool resets_at(int token) const { return *this && (resets_->words[token / 32] >> token % 32 & 1) != 0; }

  /// The run that a scan of `tokens` meets first.
  __device__ Run first(Run tokens, bool reverse) const {
    return !*this ? tokens : reverse ? last_of(tokens) : first_of(tokens);
  }

  /// Calls `visit(run)` for each run among `tokens`, and once if there are none.
  template <class Visit>
  __device__ __forceinline__ void each(Run tokens, bool reverse, const Visit& visit) const {
#pragma unroll 1
    do {
      const Run run = first(tokens, reverse);
      visit(run);
      tokens = reverse ? Run{tokens.begin, run.begin} : Run{run.end, tokens.end};
    } while (tokens.size() > 0);
  }

 private:
  __device__ Run first_of(Run tokens) const {
#pragma unroll 1
    for (int token = tokens.begin + 1; token < tokens.end; token = (token | 31) + 1) {
      if (const uint32_t later = resets_->words[token / 32] >> token % 32; later != 0)
        return {tokens.begin, min(token + __ffs(later) - 1, tokens.end)};
    }
    return tokens;
  }

  __device__ Run last_of(Run tokens) const {
#pragma unroll 1
    for (int token = tokens.end - 1; token > tokens.begin; token = (token & ~31) - 1) {
      if (const uint32_t earlier = resets_->words[token / 32] << (31 - token % 32); earlier != 0)
        return {max(token - __clz(earlier), tokens.begin), tokens.end};
    }
    return tokens;
  }

  const Resets* resets_;
};

}  // namespace verglas::gpu::mamba2
