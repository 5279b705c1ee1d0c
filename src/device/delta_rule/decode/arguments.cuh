// What the tiled decode kernel is given.
#pragma once

#include "device/decode_check.cuh"
#include "device/delta_rule/activations.cuh"
#include "device/delta_rule/decode/operands.cuh"
#include "device/delta_rule/decodes.cuh"
#include "ops/draft_tree.h"

namespace verglas::gpu::delta_rule::decode {

/// A warp covers a line of a V-first state, with a quad of four keys in each lane.
constexpr int kMostKeys = 128;
/// A thread holds a quad from each of this many lines of a state.
constexpr int kLines = 8;
/// The threads of a block, and those of an SM at 64 registers each.
constexpr int kMostThreads = 1024;
/// With the convolution: the most columns of its weight and of its state, and the most threads of a block.
constexpr int kMostTaps = 4, kMostConvolvingThreads = 512;

/// A state is divided into `slices` tiles along V. A block holds one: all the keys of `columns` values.
struct Tiling {
  int slices, columns;
  /// The threads that lie side by side along a line.
  int line_threads;
  int threads;
  /// In the kernel for drafts, a loader reads one token. It has 2^`loader_bits` threads: one for each key and each
  /// value.
  int loader_bits, loaders;
  /// Whether the convolution is fused. A block then has a whole head, and the blocks that share a head of k are a
  /// cluster.
  bool convolves = false;
  /// Whether to prefetch while the previous kernel runs. With many blocks that would take bandwidth from it.
  bool prefetches = false;
  /// The blocks from this one on start after that kernel, and prefetch their state while they find their operands.
  uint32_t first_wave = 0;
};

/// What is known when the kernel is planned.
struct Shape {
  int sequences, tokens, heads, keys, values;
  /// The value heads that share a head of q, and of k.
  int q_group, k_group;
  /// Of the pool.
  int slots, null_slot;
  Tiling tiling;
  DType state_dtype;
  bool v_first, has_indices;
};

/// The RMS norm of each head's output.
struct Norm {
  Floats weight, gate, y;
  float eps = 0, weight_offset = 0, inverse_width = 0;
  bool silu = false;
};

/// The states of the convolution, whose slots may lie any distance apart.
struct Histories {
  /// By channel and column, as its last two axes.
  Floats slot;
  int64_t slot_stride = 0;

  __device__ char* at(int number, int channel, int column) const {
    return slot.at(0, 0, channel, column) + number * slot_stride;
  }
};

/// The convolution that makes q, k and v.
struct Convolution {
  /// The channels of x are its third axis, and those of the weight and the bias too.
  Floats x, weight, bias;
  Histories before, after;
  /// The first channels of q, k and v.
  int firsts[3] = {};
  int width = 0, state_length = 0;
  bool silu = false;
};

struct Arguments : Shape, Activations {
  Integers cu_seqlens, state_indices, has_initial_state;
  Lines initial, final;
  Floats q, k, v, g, b, w, A_log, dt_bias, o;
  Norm norm;
  Convolution convolution;

  /// Negative for padding.
  __device__ int slot(int2 index) const {
    const int slot = state_indices.value(index);
    return slot >= slots || slot == null_slot ? -1 : slot;
  }
};

struct DraftArguments {
  /// D, or 1.
  int count;
  Integers accepted;
  /// Row 0 of `draft_states`.
  Lines states;
  DraftTree tree;
};

void launch_decodes(const Call& call, const Arguments& a, const DecodeCheck& check);
/// `check` is for a call that has no list.
void launch_drafts(const Call& call, const Arguments& a, const DraftArguments& drafts, const DecodeList& list,
                   const DecodeCheck& check);

}  // namespace verglas::gpu::delta_rule::decode
