// Mirrors host arrays on a GPU, and runs a plan on them through a captured CUDA graph.
#pragma once

#include "support/run.h"

namespace verglas::test {

class GpuRun {
 public:
  GpuRun(Plan plan, Arrays arrays, Array workspace);

  /// Copies everything there, replays the graph, and copies everything back.
  void run();

 private:
  void capture();
  void copy_all(bool to_device) const;
  std::byte* mirror_of(const Array& array, const void* address) const;

  Plan plan_;
  Arrays arrays_;
  Array workspace_;
  std::map<const Storage*, std::shared_ptr<void>> mirrors_;
  std::shared_ptr<void> stream_, graph_;
};

}  // namespace verglas::test
