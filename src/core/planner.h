// Covers a graph with kernels.
#pragma once

#include "core/graph_data.h"

namespace verglas::detail {

struct Planned {
  /// In order of preference.
  std::vector<Plan> plans;
  /// If there are none: the op that no kernel took, and every reason.
  std::string failure;
};

/// Finds up to `limit` plans. At each node, longer chains come first, then earlier engines, then earlier kernels.
/// If `pinned` is not empty, only the engine of that name is asked.
Planned find_plans(const GraphData& graph, const DeviceInfo& device, std::span<const Engine> engines,
                   std::string_view pinned, int limit);

/// Why `engine` can serve nothing on `device`, or an empty string.
std::string why_unavailable(const Engine& engine, const DeviceInfo& device);

}  // namespace verglas::detail
