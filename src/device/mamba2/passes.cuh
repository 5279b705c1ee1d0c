// Runs each Mamba-2 op as a series of passes. An engine supplies the two kernels that have MMAs.
//
//   forward    prepare, scan
//   backward   prepare, scan (unless its states were saved), reverse scan, the gradients of B and C, those of the steps
//
// The gradient of x is the forward scan run backward in time on dY, with B and C exchanged.
#pragma once

#include "device/mamba2/prepared.cuh"
#include "device/slots.cuh"
#include "verglas/engine.h"

namespace verglas::gpu::mamba2 {

/// For each chunk, in order or in reverse, with W = queries keys':
///
///   result = (W * decays) values + out * (queries S') + D values
///   S     <- exp(Gc) S + (in * values)' keys
///
/// Forward, `out` is e and `in` is f d. In reverse they are exchanged.
struct Scan {
  bool reverse = false;
  TensorView values{}, keys{};

  // All that follow are optional, but `queries` and `result` go together.
  TensorView queries{}, result{}, skip{};
  /// Multiplies the result before it is rounded, after a SiLU if `activates_gate`. It may be `result` itself.
  TensorView gate{};
  bool activates_gate = false;
  /// Each is indexed by the sequence's slot. They may be the same tensor.
  TensorView initial{}, final{};
  /// Receives the state with which the scan enters each span.
  TensorView saved{};
  /// Receives the checkpoints that the spans name.
  TensorView checkpoints{};
  Slots slots{};
};

/// The operands of one `Side`. For C they are dY, X, C, B, the saved states and dC.
struct SideOperands {
  TensorView rows, columns, own, other, states, result;
};

struct EngineKernels {
  /// `scratch` has `scan_bytes`.
  std::function<void(const Call&, const Prepared&, const Scan&, std::byte* scratch)> scan;
  int64_t scan_bytes = 0;
  /// Computes dC, dB and the terms of the steps' gradients.
  std::function<void(const Call&, const Prepared&, const std::array<SideOperands, 2>&, const AllStepTerms&)>
      differentiate;
  /// The parts into which `differentiate` divides the state's columns.
  int column_parts = 1;
  std::string detail{};
};

/// The inputs of the problem's op, as those of the forward op.
Mamba2::Inputs<Operand> forward_inputs(const Problem& problem);
/// Its options.
Mamba2 options_of(const Problem& problem);

/// Why the kernels cannot index this problem, or nothing.
std::optional<Refusal> refuse_large(const Problem& problem);
/// Whether a call of the forward op goes token by token, whatever the lengths of its sequences.
bool is_decode(const Problem& problem);

/// Whether the device sorts the call's sequences, so that only prompts have spans.
bool is_mixed_batch(const Problem& problem);

/// For any of the four ops.
Decision configure_passes(const Problem& problem, const EngineKernels& kernels);

/// Appends a kernel for each of them.
void add_kernels(std::vector<Kernel>& kernels, Decision (*configure)(const Problem&));

}  // namespace verglas::gpu::mamba2
