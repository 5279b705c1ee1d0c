// Where the states of a scan come from and go to.
#pragma once

#include "device/slots.cuh"
#include "engines/hopper/varlen/segments.cuh"
#include "ops/slot_checkpoints.h"

namespace verglas::hopper::delta_rule {

/// One head's K x V state in global memory. Without a dtype it is absent.
struct StateMatrix {
  void* data;
  DType dtype;
  int keys, values;
  int64_t key_stride, value_stride;

  __device__ bool has(int key, int value) const { return key < keys && value < values; }
  __device__ int64_t offset(int key, int value) const { return key * key_stride + value * value_stride; }
  __device__ float at(int key, int value) const {
    if (dtype == DType::float32) return static_cast<const float*>(data)[offset(key, value)];
    return widen(static_cast<const uint16_t*>(data)[offset(key, value)]);
  }

  // Between float32 and the elements as they are stored. One copy of the code serves both 16-bit types.
  __device__ static float widen(float stored) { return stored; }
  __device__ float widen(uint16_t stored) const {
    return dtype == DType::float16 ? gpu::unpack<gpu::fp16>(stored).x : gpu::unpack<gpu::bf16>(stored).x;
  }
  __device__ static void narrow(float x, float& stored) { stored = x; }
  __device__ void narrow(float x, uint16_t& stored) const {
    stored = static_cast<uint16_t>(dtype == DType::float16 ? gpu::pack<gpu::fp16>(x, 0) : gpu::pack<gpu::bf16>(x, 0));
  }
};

/// A caller's [N,HV,K,V] state, which may be absent.
struct StateTensor {
  gpu::Tensor<4> tensor;
  int keys, values;

  StateTensor() = default;
  explicit StateTensor(const TensorView& key_first)
      : tensor(key_first),
        keys(key_first ? static_cast<int>(key_first.shape[2]) : 0),
        values(key_first ? static_cast<int>(key_first.shape[3]) : 0) {}

  __device__ StateMatrix matrix(int64_t index, int head) const {
    if (index < 0) return {};
    const int64_t offset = tensor.offset(index, head) * (tensor.dtype == DType::float32 ? 4 : 2);
    return {tensor.as<std::byte>() + offset, tensor.dtype, keys, values, tensor.strides[2], tensor.strides[3]};
  }
};

/// The states at which each sequence's scan starts and ends, and its checkpoints. In a reverse scan `first` is the
/// gradient of the final state, and `last` that of the initial one.
struct Ends {
  __device__ StateMatrix first_of(int sequence, int head) const {
    return first.matrix(slots.resumes(sequence) ? slots.slot(sequence) : -1, head);
  }
  __device__ StateMatrix last_of(int sequence, int head) const { return last.matrix(slots.slot(sequence), head); }
  __device__ bool is_padding(int sequence) const { return slots.slot(sequence) < 0; }

  /// The number of steps after which a segment that starts at `first_step` stores its first checkpoint, or 0.
  __device__ unsigned first_checkpoint(const Segments& segments, const Segment& segment, unsigned first_step) const {
    if (checkpoint_chunks == 0 && !in_slots) return 0;
    const Segment whole = segments.whole_sequence(segment.sequence);
    const int done = (segment.begin - whole.begin) / kChunk;
    if (!in_slots) return first_step + checkpoint_chunks - done % checkpoint_chunks;
    const int chunks = static_cast<int>(in_slots.offset_within(segment.sequence, whole.end - whole.begin)) / kChunk;
    return chunks * updates > done ? first_step + chunks * updates - done : 0;
  }

  /// The checkpoint at the end of a chunk, or none if that is short. All lanes of a warp call this together.
  __device__ StateMatrix checkpoint_after(const Segments& segments, int sequence, Chunk chunk, int head) const {
    if (in_slots) return checkpoints.matrix(in_slots.slot(sequence), head);
    unsigned count = 0;
    for (int n = lane_index(); n <= sequence; n += 32) {
      const Segment whole = segments.whole_sequence(n);
      count += ((n == sequence ? chunk.begin + chunk.size : whole.end) - whole.begin) / kChunk / checkpoint_chunks;
    }
    const int64_t index = int64_t{__reduce_add_sync(gpu::kAllLanes, count)} - 1;
    return checkpoints.matrix(chunk.size == kChunk && index < checkpoint_count ? index : -1, head);
  }

  StateTensor first{}, last{};
  /// Instead of `first`. With values of zero, the last state is then the sequence's transition M.
  bool starts_from_identity = false;
  gpu::Slots slots{};
  /// The last split of a sequence may finish, and overwrite the sequence's slot of a pool, before the first split has
  /// read it. So the summary scan copies the initial state here, indexed by the sequence's first split point.
  StateTensor copies{};
  StateTensor checkpoints{};
  int checkpoint_chunks = 0;
  int64_t checkpoint_count = 0;
  /// With these, `checkpoints` is the pool. Their offsets count tokens, each of which has `updates` rows here.
  SlotCheckpoints in_slots{};
  int updates = 1;
};

}  // namespace verglas::hopper::delta_rule
