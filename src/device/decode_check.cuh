// The check of a short decode call's indices, inside a kernel each of whose blocks works on one sequence.
//
// Blocks cannot wait for each other, so each decides for itself: it looks at all the offsets, and compares its own
// slots with everyone's. If it finds a fault it poisons its whole sequence, after its own writes. Any block that writes
// to the same place finds that fault too, so the last write there is a NaN.
//
// The grid has the same number of consecutive blocks for each task. The tasks are the sequences and, with `cu_seqlens`,
// the tokens before them all and those after.
#pragma once

#include "device/index_check.cuh"
#include "device/index_screen.cuh"
#include "device/opaque.cuh"
#include "device/tensor.cuh"

namespace verglas::gpu {

/// The fused step writes o, the norm's result and two states.
using SequenceCheck = IndexCheck<4>;

/// A kernel takes `screen` as its first argument, and `sequences` as its last.
struct DecodeCheck {
  Screen screen;
  SequenceCheck sequences;
};

/// Decides whether a decode kernel makes the check.
class PlannedDecodeCheck {
 public:
  PlannedDecodeCheck(std::span<const Node> nodes, int64_t sequences);

  /// For `Launch::checks_indices`.
  bool is_complete() const { return is_complete_; }
  DecodeCheck bind(const Call& call) const;

 private:
  PlannedCheck check_;
  bool is_complete_, is_active_;
};

/// Whether sequence n has a bad count of accepted tokens or of drafts, if `other` is n, or else shares a slot with
/// `other`.
__device__ inline bool finds_fault_in_drafts(const rules::Rules& rules, int n, int other) {
  const rules::Slots& slots = rules.slots;
  if (other == n) return static_cast<bool>(slots.check_accepted(n, rules.offsets));
  bool found = false;
#pragma unroll 1
  for (int column = 0; slots.indices.columns > 1 && column < slots.indices.columns; ++column) {
    const int64_t own = slots.indices.at(n, column);
    found |= slots.is_live(own) && slots.has(other, slots.indices.columns, own);
  }
  return found;
}

/// The part of a task's check that falls to one of `threads` threads.
__device__ inline bool finds_fault(const Screen& screen, const SequenceCheck& check, int task, int thread,
                                   int threads) {
  bool found = false;
#pragma unroll 1
  for (int other = thread; other < screen.count(); other += threads) {
    // Hoisted out of the loop, the load of the task's own slot would be a trip to memory of its own.
    make_opaque(task);
    const bool is_sequence = task < screen.count();
    int own = 0;
    const Screen::Entry theirs = screen.read(other, is_sequence ? task : 0, own);
    found |= screen.has_bad_offsets(theirs) | (is_sequence & other != task & theirs.slot == own & screen.is_live(own));
    if (__builtin_expect(screen.has_drafts() && is_sequence, 0))
      found |= finds_fault_in_drafts(check.rules, task, other);
  }
  return found;
}

/// Every token is in the range of at least one task, whatever the offsets are.
__device__ inline Range packed_tokens(const rules::Offsets& offsets, int task, int sequences) {
  const auto edge = [&](int i) { return clamp(offsets.values.at(i), 0, offsets.end); };
  if (task < sequences) return {edge(task), edge(task + 1)};
  return task == sequences ? Range{0, edge(0)} : Range{edge(sequences)};
}

__device__ __noinline__ inline void fail_task(const SequenceCheck& check, int sequences) {
  const bool is_packed = check.rules.offsets.count() > 0;
  const uint32_t blocks_each = gridDim.x / (sequences + (is_packed ? 2 : 0));
  const int task = static_cast<int>(blockIdx.x / blocks_each);
#pragma unroll 1
  for (int i = 0; i < check.written_count; ++i) {
    const Written& x = check.written[i];
    if (x.leading == Leading::other && is_packed) {
      poison(x, {}, packed_tokens(check.rules.offsets, task, sequences));
    } else if (task < sequences) {
      x.leading == Leading::slots ? poison_slots(x, check.rules.slots, task) : poison(x, {task, task + 1});
    }
  }
  // One block reports, or the host could raise between two reports, and then again.
  if (blockIdx.x % blocks_each != 0) return;
  const rules::Fault fault = first_fault(check.rules);
  if (task == min(fault.position, int64_t{sequences - 1})) report(check.record, check.op, fault);
}

/// The whole block calls this after its last write, with what each thread found.
__device__ inline void finish_check(const Screen& screen, const SequenceCheck& check, bool found) {
  if (screen.count() > 0 && __syncthreads_or(found) != 0) fail_task(check, screen.count());
}

}  // namespace verglas::gpu
