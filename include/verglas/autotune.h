// Chooses among a graph's plans by timing them. Nothing is timed unless this is called.
#pragma once

#include "verglas/graph.h"

namespace verglas {

struct Timing {
  Plan plan;
  /// The median time of one run.
  double microseconds = 0;
};

/// Times each of `graph.candidates(options)` that fits the workspace, on these tensors, and returns them fastest first.
/// Throws `NotSupported` if there is none. It overwrites the outputs, leaves the inputs as they were, those that are
/// updated in place too, and waits for the stream.
std::vector<Timing> autotune(const Graph& graph, std::span<const Binding> bindings, Workspace workspace = {},
                             Stream stream = nullptr, const PlanOptions& options = {});

}  // namespace verglas
