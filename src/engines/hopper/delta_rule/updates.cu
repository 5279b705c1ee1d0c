#include "device/launch.cuh"
#include "device/tensor.cuh"
#include "engines/hopper/delta_rule/updates.cuh"
#include "host/workspace_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

// A [B,T,H,D] or [B,T,H] tensor and its counterpart with n rows for each token, in units of `Word`.
template <class Word>
struct RowCopy {
  Word *by_token, *by_update;
  int64_t strides[3], rows;
  int tokens, heads, words, updates, row;
  bool gathers, fills;
  Word filler;
};

// A warp takes one token.
template <class Word>
__global__ void __launch_bounds__(kThreads) copy_rows(const __grid_constant__ RowCopy<Word> x) {
  gpu::await_previous_kernel();
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (token >= x.rows) return;
  const int width = x.heads * x.words;
  Word* source = x.by_token + token / x.tokens * x.strides[0] + token % x.tokens * x.strides[1];
  Word* first = x.by_update + token * x.updates * width;
  const auto by_token = [&](unsigned at) { return source + at / x.words * x.strides[2] + at % x.words; };
  // The loads of a pass are in flight together.
  constexpr int kPass = 4;
  for (int start = threadIdx.x % 32; start < width; start += kPass * 32) {
    Word held[kPass];
#pragma unroll
    for (int i = 0; i < kPass; ++i) {
      if (const int at = start + i * 32; at < width) held[i] = x.gathers ? first[x.row * width + at] : *by_token(at);
    }
#pragma unroll
    for (int i = 0; i < kPass; ++i) {
      const int at = start + i * 32;
      if (at >= width) break;
      *(x.gathers ? by_token(at) : first + x.row * width + at) = held[i];
      for (int update = 0; x.fills && update < x.updates; ++update) {
        if (update != x.row) first[update * width + at] = x.filler;
      }
    }
  }
}

template <class Word>
void launch_copy(const Updates::Copy& copy, bool gathers, Word minus_infinity, const Call& call) {
  const TensorView& x = copy.by_token;
  const auto in_words = [&](int64_t elements) {
    return elements * size_of(x.dtype) / static_cast<int64_t>(sizeof(Word));
  };
  const auto updates = static_cast<int>(copy.by_update.shape[1] / x.shape[1]);
  const RowCopy<Word> rows{.by_token = static_cast<Word*>(x.data),
                           .by_update = static_cast<Word*>(copy.by_update.data),
                           .strides = {in_words(x.strides[0]), in_words(x.strides[1]), in_words(x.strides[2])},
                           .rows = x.shape[0] * x.shape[1],
                           .tokens = static_cast<int>(x.shape[1]),
                           .heads = static_cast<int>(x.shape[2]),
                           .words = static_cast<int>(x.rank() == 4 ? in_words(x.shape[3]) : 1),
                           .updates = updates,
                           .row = copy.row == Updates::Row::first ? 0 : updates - 1,
                           .gathers = gathers,
                           .fills = copy.filler != Updates::Filler::any,
                           .filler = copy.filler == Updates::Filler::minus_infinity ? minus_infinity : Word{}};
  gpu::launch(copy_rows<Word>,
              {.blocks = dim3(gpu::ceil_div<int64_t>(rows.rows, kWarps)), .threads = kThreads, .starts_early = true},
              call, rows);
}

void launch_copy(const Updates::Copy& copy, bool gathers, const Call& call) {
  const DType dtype = copy.by_token.dtype;
  if (copy.by_token.rank() == 4) return launch_copy<uint4>(copy, gathers, {}, call);
  if (dtype == DType::float32) return launch_copy<uint32_t>(copy, gathers, 0xFF800000, call);
  launch_copy<uint16_t>(copy, gathers, dtype == DType::bfloat16 ? 0xFF80 : 0xFC00, call);
}

// Offsets that are out of range stay so.
__global__ void scale_offsets(gpu::Tensor<2> offsets, int64_t* scaled, int count, int columns, int updates) {
  gpu::await_previous_kernel();
  const int n = blockIdx.x * blockDim.x + threadIdx.x;
  if (n < count) scaled[n] = gpu::clamp(offsets.index_at(n / columns, n % columns), INT32_MIN, INT32_MAX) * updates;
}

}  // namespace

void Updates::replace(TensorView& x, Row row, Filler filler, std::vector<Copy>& copies) {
  if (op_.num_householder == 1 || !x) return;
  Dims shape = x.shape;
  shape[1] *= op_.num_householder;
  copies.push_back({x, allocate_tensor(workspace_, x.dtype, shape), row, filler});
  x = copies.back().by_update;
}

void Updates::replace_input(TensorView& x, Row row, Filler filler) { replace(x, row, filler, inputs_); }
void Updates::replace_output(TensorView& x, Row row) { replace(x, row, Filler::any, outputs_); }

const TensorView& Updates::replace_offsets(TensorView& cu_seqlens) {
  if (op_.num_householder == 1 || !cu_seqlens) return cu_seqlens;
  offsets_ = cu_seqlens;
  return cu_seqlens = scaled_offsets_ = allocate_tensor(workspace_, DType::int64, cu_seqlens.shape);
}

void Updates::scatter(const Call& call) const {
  for (const Copy& copy : inputs_) launch_copy(copy, false, call);
  if (!offsets_) return;
  const auto count = static_cast<int>(offsets_.elements());
  gpu::launch(scale_offsets,
              {.blocks = dim3(gpu::ceil_div(count, kThreads)), .threads = kThreads, .starts_early = true}, call,
              gpu::Tensor<2>(offsets_), static_cast<int64_t*>(scaled_offsets_.data), count,
              count / static_cast<int>(offsets_.shape[0]), static_cast<int>(op_.num_householder));
}

void Updates::gather(const Call& call) const {
  for (const Copy& copy : outputs_) launch_copy(copy, true, call);
}

}  // namespace verglas::hopper::delta_rule
