// The arguments of the kernel for few tokens, which kernel.cuh describes.
#pragma once

#include "device/fast_divisor.cuh"
#include "device/indices.cuh"
#include "device/matmul/epilogue.cuh"
#include "engines/hopper/matmul/lane_weights.cuh"

namespace verglas::hopper::few_tokens {

using namespace matmul;
using gemm::kTileBytes, gemm::kWarpRows, gemm::Unpacking;

constexpr int kWarps = 16, kThreads = 32 * kWarps;
/// Each warp has this many k-tiles of the weights on their way from memory.
constexpr int kStages = 2;
/// The most choices, T k, that a block can sort by itself.
constexpr int kMostChoices = 1024;
/// A row tile has up to `kMostTokens` choices of one expert, which are the MMA's N. A block stages the rows of x for up
/// to `kMostStagedRows` choices at a time.
constexpr int kMostTokens = 8, kMostStagedRows = 16;
/// The down pass counts arrivals for this many columns of a token together.
constexpr int kSegmentColumns = 8;

/// What both passes know of the layer. They number their rows as the choices are numbered: token t's j-th choice is row
/// t k + j. `experts` and `weights` are the top-k indices and weights.
struct Layer {
  gpu::Indices<2> experts;
  gpu::Tensor<2> weights;
  int tokens = 0, top_k = 0;
  /// 2^20 / k, rounded up, which divides exactly up to `kMostChoices`.
  uint32_t top_k_reciprocal = 0;
  /// The weighted sum.
  Matrix y{};
  /// [token, segment]: how many of the token's rows are complete there.
  int* arrivals = nullptr;
  int segments = 0;

  __device__ uint32_t token_of(uint32_t choice) const { return choice * top_k_reciprocal >> 20; }
  __device__ int expert_of(uint32_t choice) const {
    return experts.at(token_of(choice), choice - token_of(choice) * top_k);
  }
  __device__ float weight_of(uint32_t choice) const {
    return weights.at(token_of(choice), choice - token_of(choice) * top_k);
  }
};

/// How the work is divided.
struct Partition {
  int blocks = 0, shared_bytes = 0;
  /// Of each row tile, and of each row of the weights.
  int strips = 0, k_tiles = 0;
  /// The warps that share a strip by taking its k-tiles in turn (split-K), and the number of such groups in a block.
  int group_size = 0, groups = 0;
  /// log2 of the most choices in a row tile.
  int token_shift = 0;
  /// The room for staged rows of x, and the bytes from one to the next.
  int staged_rows = 0, pitch = 0;
  /// A chunk is the 256 values of a row that a warp stages at a time.
  gpu::FastDivisor by_blocks{}, by_strips{}, by_chunks{};
};

/// A strip is two halves of eight rows of the weights: eight gates and their values, or else 16 adjacent rows.
struct StripShape {
  /// The columns of y that it gives.
  int width = 0;
  /// Column c of y has its first row at `c + (c & spread)`. That is c if the gates come first, 2 c if they alternate
  /// with the values, and skips every other 32 if they alternate in blocks.
  int spread = 0;
  /// From a row of the first half to that of the second.
  int distance = 0;
};

struct Params {
  /// y has a row for each choice: the activation in the up pass, and the second GEMM in the down pass.
  Matrix x, w, y;
  gpu::Tensor<2> bias;
  /// The factor by which the dequantised weights are too small.
  float gain = 1;
  bool is_up = false;
  /// Whether x is quantised to `fp8_block` as it is staged.
  bool quantizes_x = false;
  GluOptions options{};
  Layer layer{};
  Partition partition{};

  StripShape strip{};
  gemm::ScaleSteps scale_steps{};
  int row_bytes = 0;

  __host__ __device__ bool is_gated() const { return is_up && options.is_gated(); }
};

using Passes = std::array<Params, 2>;

/// Sets the partition of both. Returns why the kernel cannot run them, or an empty string.
std::string partition(Passes& passes, int processors);

/// This fills in the members after the partition.
void launch(Params params, const Call& call);

/// The kernel for one type of x. Each has a translation unit of its own.
using KernelFunction = void (*)(Params);
template <class T>
KernelFunction kernel_for(const Params& params);

}  // namespace verglas::hopper::few_tokens
