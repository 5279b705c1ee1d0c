// What a graph holds.
#pragma once

#include "verglas/graph.h"

namespace verglas::detail {

/// The memory behind a graph input or an op's result, and behind every view of it.
struct Buffer {
  TensorSpec spec;
  /// The caller's name for it, as an index into the ports, or -1.
  int port = -1;
  /// The node that makes it (-1 for an input), and the last node that uses it.
  int producer = -1, last_use = -1;
  bool has_views = false;
  /// Several nodes each write a part of it. `producer` is the last of them.
  bool is_joined = false;
};

struct GraphData {
  /// Tells this graph's values from another's.
  uint64_t id = 0;
  std::vector<Port> ports;
  std::vector<Buffer> buffers;
  std::vector<Operand> values;
  std::vector<Node> nodes;

  /// The device of every tensor. Throws if there are no nodes, or they disagree.
  Device device() const;
};

}  // namespace verglas::detail
