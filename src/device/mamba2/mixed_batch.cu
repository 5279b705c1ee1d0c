// Sorts the sequences of a packed call: prompts get spans, and decodes and drafts go on a list. So the other kernels
// spend nothing on empty rows, and the scan's blocks share the prompts evenly.
#include "device/block_counter.cuh"
#include "device/mamba2/kernels.cuh"

namespace verglas::gpu::mamba2 {
namespace {

constexpr int kMostThreads = 1024;

struct Work {
  int spans = 0;
  bool is_decode = false;
};

__device__ Work work_of(const Prepared& p, const Decodes& decodes, int n) {
  if (n >= p.sizes.sequences) return {};
  const Sequence tokens = sequence_at(p.cu_seqlens, n, p.sizes.tokens);
  const auto length = static_cast<int>(tokens.end - tokens.begin);
  if (length == 0) return {.is_decode = !decodes.is_idle_if_empty(n)};
  return goes_token_by_token(decodes, n, length) ? Work{.is_decode = true} : Work{.spans = ceil_div(length, kSpan)};
}

__global__ void __launch_bounds__(kMostThreads)
    mamba2_sort(const __grid_constant__ Prepared p, const __grid_constant__ Decodes decodes, DecodeList list) {
  __shared__ int totals[32], spans_so_far;
  // Only bad offsets make more spans than there is room for.
  const auto add_spans = [&](int a, int b) { return min(a + b, p.sizes.spans); };
  if (threadIdx.x == 0) spans_so_far = 0;
  await_previous_kernel();
  BlockCounter listed;
  for (int first = 0; first < p.sizes.sequences; first += blockDim.x) {
    const int n = first + threadIdx.x;
    const Work work = work_of(p, decodes, n);
    const int among_these = block_scan(work.spans, totals, add_spans), end = add_spans(spans_so_far, among_these);
    if (p.first_spans != nullptr && n < p.sizes.sequences) p.first_spans[n + 1] = end;
    if (const int place = listed.add(work.is_decode); work.is_decode) list.sequences[place] = n;
    if (threadIdx.x == blockDim.x - 1) spans_so_far = end;
  }
  if (threadIdx.x != 0) return;
  if (p.first_spans != nullptr) p.first_spans[0] = 0;
  *list.counters = {.sequences = listed.count(), .claimed = 0};
}

}  // namespace

void sort_sequences(const Call& call, const Prepared& prepared, const Decodes& decodes, const DecodeList& list) {
  const int threads = std::clamp(ceil_div(prepared.sizes.sequences, 32) * 32, 32, kMostThreads);
  launch(mamba2_sort, {.blocks = 1, .threads = threads, .starts_early = true}, call, prepared, decodes, list);
}

}  // namespace verglas::gpu::mamba2
