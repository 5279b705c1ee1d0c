// What a plan holds.
#pragma once

#include "core/graph_data.h"

namespace verglas::detail {

/// A step as it is run.
struct RunnableStep {
  int first_node = 0, node_count = 0;
  Launch launch;
  decltype(Engine::read_back) read_back = nullptr;
  /// What a profiler calls it.
  std::string range_name{};
  int64_t workspace_offset = 0;
};

/// Where a buffer lives: in the caller's tensor for `port`, or else in the workspace.
struct Placement {
  int port = -1;
  int64_t workspace_offset = 0;
};

struct Program {
  /// Every part of the workspace starts at a multiple of this.
  static constexpr int64_t kAlignment = 256;

  DeviceInfo device;
  std::vector<Port> ports;
  /// The graph's, each as the kernel of its step sees it.
  std::vector<Node> nodes;
  std::vector<Step> steps;
  /// One for each step.
  std::vector<RunnableStep> runnable_steps;
  /// One for each buffer of the graph.
  std::vector<Placement> placements;
  int64_t workspace_bytes = 0;
  /// Null on a CPU, where indices are checked before the run.
  void (*raise_earlier_fault)(Device) = nullptr;
  void (*run_in_range)(const Launch&, const Call&, const std::string& name) = nullptr;

  std::span<const Node> nodes_of(const RunnableStep& step) const {
    return std::span(nodes).subspan(step.first_node, step.node_count);
  }
};

/// Fills in the placements, each step's workspace offset and the total. Lifetimes that do not meet share memory.
void lay_out_workspace(const GraphData& graph, Program& program);

}  // namespace verglas::detail
