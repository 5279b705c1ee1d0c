// Where a kernel leaves word of a bad index: host memory that the GPU writes only then, and that the host reads at the
// start of each run.
#pragma once

#include "ops/index_rules.h"

namespace verglas::gpu {

struct FaultRecord {
  /// A kernel takes it from empty to busy to full, and the host from full to busy to empty.
  static constexpr uint32_t kEmpty = 0, kBusy = 1, kFull = 2;

  uint32_t state = kEmpty;
  /// The op's label. Like the operand's name, it points to static text on the host.
  std::string_view op{};
  rules::Fault fault{};
};

/// The record of the context that a launch on `device` uses, at its address there. The first call in a context maps it,
/// which is allowed while a stream is being captured.
FaultRecord* fault_record(Device device);

}  // namespace verglas::gpu
