// Threads that each have their own scratch memory in a kernel's workspace.
#pragma once

#include <tuple>

#include "engines/cpu/simd/parallel.h"
#include "host/workspace_allocator.h"
#include "verglas/engine.h"

namespace verglas::cpu::VERGLAS_ISA {

/// Runs `tasks` tasks, each with a `Scratch(allocator, arguments...)` allocated from its thread's part of the
/// workspace.
template <class Scratch, class... Arguments>
class Workers {
 public:
  Workers(const DeviceInfo& device, int64_t tasks, const Arguments&... arguments)
      : tasks_(tasks),
        threads_(static_cast<int>(std::clamp<int64_t>(tasks, 1, device.processors))),
        arguments_(arguments...) {
    WorkspaceAllocator allocator;
    const Scratch measured(allocator, arguments...);
    thread_bytes_ = allocator.bytes();
  }

  int64_t bytes() const { return threads_ * thread_bytes_; }

  /// Calls `body(task, scratch)` for each task.
  template <class Body>
  void run(std::byte* workspace, const Body& body) const {
    parallel_for(tasks_, threads_, [&](int64_t task, int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      WorkspaceAllocator allocator(workspace + thread * thread_bytes_);
      Scratch scratch = std::apply([&](const auto&... each) { return Scratch(allocator, each...); }, arguments_);
      body(task, scratch);
    });
  }

 private:
  int64_t tasks_;
  int threads_;
  std::tuple<Arguments...> arguments_;
  int64_t thread_bytes_;
};

}  // namespace verglas::cpu::VERGLAS_ISA
