// Checks index operands on the GPU. After a fault, what the call writes is NaN, and the next run raises the error.
//
// Kernels clamp what they read, so a check need not come first. By default one block makes it after the op's kernels
// (index_check.cu). Kernels that are too short for another launch make it themselves, and set `Launch::checks_indices`:
// see decode_check.cuh and matmul/schedule.cu.
#pragma once

#include "device/fault_record.h"
#include "device/poison.cuh"
#include "ops/serving_rules.h"
#include "verglas/engine.h"

namespace verglas::gpu {

/// What the first axis of a written tensor counts.
enum class Leading : uint8_t { slots, sequences, other };

struct Written : Region {
  Leading leading = Leading::other;
};

/// A kernel argument, for a call that writes up to `Capacity` tensors.
template <int Capacity, class Rules = rules::Rules>
struct IndexCheck {
  Rules rules;
  /// Null if the fault is not to be reported.
  FaultRecord* record = nullptr;
  std::string_view op;
  int written_count = 0;
  Written written[Capacity];
};

/// The check of a problem, but for its addresses. The ops of a fused kernel share their indices, so the rules are those
/// of the first op.
class PlannedCheck {
 public:
  explicit PlannedCheck(std::span<const Node> nodes);

  /// False if the caller supplies no index that could break a rule.
  explicit operator bool() const { return is_needed_; }
  const rules::AllRules& rules() const { return rules_; }

  template <int Capacity, class Rules>
  void bind(const Call& call, IndexCheck<Capacity, Rules>& check) const {
    check.rules = bind_rules(call), check.record = fault_record(call.device()), check.op = op_;
    check.written_count = static_cast<int>(written_.size());
    bind_written(call, check.written);
  }

 private:
  rules::AllRules bind_rules(const Call& call) const;
  void bind_written(const Call& call, std::span<Written> targets) const;

  rules::AllRules rules_;
  std::string_view op_;
  bool is_needed_ = false;
  /// For each operand of the rules, its number among the first op's inputs, or -1.
  std::array<int, 9> inputs_{};
  std::vector<std::pair<Operand, Written>> written_;
};

// The whole block calls the next three functions.

/// The fault that the host would have named, of rules that are known to be broken.
template <class Rules>
__device__ rules::Fault first_fault(const Rules& rules) {
  __shared__ unsigned long long first;
  if (threadIdx.x == 0) first = rules.count() - 1;
  __syncthreads();
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < rules.count(); i += blockDim.x) {
    if (!rules.check(i)) continue;
    atomicMin(&first, i);
    break;
  }
  __syncthreads();
  return rules.check(static_cast<int64_t>(first));
}

/// A fault is dropped while an earlier one waits to be raised.
__device__ inline void report(FaultRecord* record, std::string_view op, const rules::Fault& fault) {
  if (threadIdx.x != 0 || record == nullptr) return;
  volatile uint32_t& state = record->state;
  // Over PCIe an atomic is atomic only among the GPU's threads, so it is tried only on a state that the host leaves be.
  if (state != FaultRecord::kEmpty) return;
  if (atomicCAS(&record->state, FaultRecord::kEmpty, FaultRecord::kBusy) != FaultRecord::kEmpty) return;
  record->op = op;
  record->fault = fault;
  __threadfence_system();
  state = FaultRecord::kFull;
}

/// Leaves alone what is padding, so that only the call's own requests lose their states.
__device__ inline void poison_slots(const Region& pool, const rules::Slots& slots, int64_t sequence) {
#pragma unroll 1
  for (int64_t column = 0; column < slots.indices.columns; ++column) {
    if (const int64_t slot = slots.slot(sequence, column); slots.is_live(slot)) poison(pool, {slot, slot + 1});
  }
}

/// Reports the fault and poisons all that the call writes. One block calls this, and no other may write there after it.
template <int Capacity, class Rules>
__device__ __noinline__ void fail_call(const IndexCheck<Capacity, Rules>& check) {
  report(check.record, check.op, first_fault(check.rules));
#pragma unroll 1
  for (int i = 0; i < check.written_count; ++i) {
    const Written& x = check.written[i];
    if (x.leading != Leading::slots) poison(x);
#pragma unroll 1
    for (int64_t n = 0; x.leading == Leading::slots && n < check.rules.slots.sequences; ++n)
      poison_slots(x, check.rules.slots, n);
  }
}

}  // namespace verglas::gpu
