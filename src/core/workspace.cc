#include <algorithm>

#include "core/extent.h"
#include "core/program.h"

namespace verglas::detail {
namespace {

// First-fit allocation along the order of the nodes.
class Arena {
 public:
  // Reserves `bytes` from node `now` through node `until`. `now` never decreases.
  int64_t reserve(int64_t bytes, int now, int until) {
    if (bytes == 0) return 0;
    bytes = (bytes + Program::kAlignment - 1) / Program::kAlignment * Program::kAlignment;
    std::erase_if(live_, [&](const Block& block) { return block.until < now; });
    int64_t begin = 0;
    auto next = live_.begin();
    for (; next != live_.end() && next->begin - begin < bytes; ++next) begin = next->end;
    live_.insert(next, {begin, begin + bytes, until});
    size_ = std::max(size_, begin + bytes);
    return begin;
  }
  int64_t size() const { return size_; }

 private:
  struct Block {
    int64_t begin, end;
    int until;
  };
  std::vector<Block> live_;  // by address
  int64_t size_ = 0;
};

}  // namespace

void lay_out_workspace(const GraphData& graph, Program& program) {
  program.placements.clear();
  program.placements.reserve(graph.buffers.size());
  for (const Buffer& buffer : graph.buffers) program.placements.push_back({.port = buffer.port});
  std::vector<bool> is_placed(graph.buffers.size());
  Arena arena;
  for (RunnableStep& runnable : program.runnable_steps) {
    // All that a fused kernel touches is live from its first node.
    const int now = runnable.first_node;
    for (const Node& node : program.nodes_of(runnable)) {
      for (const Operand& output : node.outputs) {
        if (!output || !output.stored || is_placed[output.buffer]) continue;
        is_placed[output.buffer] = true;
        const Buffer& buffer = graph.buffers[output.buffer];
        if (buffer.port >= 0) continue;
        program.placements[output.buffer].workspace_offset =
            arena.reserve(extent_of(buffer.spec).bytes(), now, buffer.last_use);
      }
    }
    runnable.workspace_offset = arena.reserve(runnable.launch.workspace_bytes, now, now);
  }
  // The slack lets a run align any pointer that it is given.
  program.workspace_bytes = arena.size() == 0 ? 0 : arena.size() + Program::kAlignment;
}

}  // namespace verglas::detail
