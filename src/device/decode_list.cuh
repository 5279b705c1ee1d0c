// The sequences of a mixed batch that go token by token. One block lists them, and the blocks of a decode kernel then
// claim tiles of their states until none are left, since the host does not know how many there are.
#pragma once

#include "device/slots.cuh"
#include "host/workspace_allocator.h"
#include "ops/draft_tree.h"

namespace verglas::gpu {

/// In the workspace. Null for a call in which all sequences go token by token.
struct DecodeList {
  struct Counters {
    int sequences;
    /// The tiles that blocks have claimed so far.
    unsigned claimed;
  };

  Counters* counters = nullptr;
  int* sequences = nullptr;

  static DecodeList allocate(WorkspaceAllocator& workspace, int64_t sequences) {
    return {workspace.allocate<Counters>(1), workspace.allocate<int>(sequences)};
  }

  __host__ __device__ explicit operator bool() const { return counters != nullptr; }
};

/// What tells the sequences that go token by token from the others.
struct Decodes {
  Slots slots;
  DraftTree tree;
  bool has_pool = false;

  Decodes() = default;
  explicit Decodes(const Serving<TensorView>& serving)
      : slots(serving), tree(serving), has_pool(static_cast<bool>(serving.state_pool)) {}

  __device__ bool has_drafts(int n) const { return slots.has_drafts(n) || tree.row(n) >= 0; }
  /// Whether sequence n, if it is empty, has no state to store.
  __device__ bool is_idle_if_empty(int n) const {
    return has_drafts(n) || slots.slot(n) < 0 || (has_pool && slots.resumes(n));
  }
};

}  // namespace verglas::gpu
