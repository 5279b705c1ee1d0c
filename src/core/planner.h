// Covers a graph with kernels.
#pragma once

#include "core/catalog.h"
#include "core/graph_data.h"

namespace verglas::detail {

struct Planned {
  /// In order of preference.
  std::vector<Plan> plans;
  /// If there are none: the op that no kernel took, and every reason.
  std::string failure;
};

struct Request {
  const DeviceInfo& device;
  const Catalog& catalog;
  /// For the pinned engine, the earlier choice and the workspace ceiling.
  const PlanOptions& options;
  int limit = 1;
  /// Runs a launch so that a profiler shows it under a name.
  void (*run_in_range)(const Launch&, const Call&, const std::string& name) = nullptr;
  /// Throws if an earlier run found a bad index on the GPU.
  void (*raise_earlier_fault)(Device) = nullptr;
};

/// At each node, earlier engines come first. Within an engine longer chains do, and then earlier kernels.
Planned find_plans(GraphData graph, const Request& request);

/// Why `engine` can serve nothing on `device`, or an empty string.
std::string why_unavailable(const Engine& engine, const DeviceInfo& device);

}  // namespace verglas::detail
