// Walks the sequences of a convolution whose operands are in host memory.
#pragma once

#include "host/slots.h"
#include "ops/conv/columns.h"
#include "ops/draft_tree.h"
#include "ops/slot_checkpoints.h"

namespace verglas::conv {

struct Sequence : host::Sequence {
  /// The number of its state.
  int64_t n;
  /// Whether that state enters and leaves here. Only under `seq_idx` do several sequences share one.
  bool first = true, last = true;

  int64_t length() const { return end - begin; }
};

template <class Visit, class Skip>
void for_each_run(const TensorView& seq_idx, int64_t row, const Visit& visit, const Skip& skip) {
  const auto id = [&](int64_t t) { return host::index_at(seq_idx, row, t); };
  int64_t used = seq_idx.shape[1];
  while (used > 0 && id(used - 1) < 0) --used;
  skip(host::Sequence{row, used, seq_idx.shape[1]});
  // A row of padding is one empty sequence, so that its state passes through.
  if (used == 0) visit(Sequence{{row, 0, 0}, row});
  bool first = true;
  for (int64_t begin = 0, end = 0; begin < used; begin = end) {
    while (end < used && id(end) == id(begin)) ++end;
    if (id(begin) < 0) {
      skip(host::Sequence{row, begin, end});
    } else {
      visit(Sequence{{row, begin, end}, row, first, end == used});
      first = false;
    }
  }
}

/// Calls `visit(Sequence)` for each sequence in order, and `skip(host::Sequence)` for the tokens that are in none.
template <class Inputs, class Visit, class Skip>
void for_each_sequence(const Inputs& in, const Sizes& s, const Visit& visit, const Skip& skip) {
  int64_t covered = 0;
  for (int64_t n = 0; n < s.states; ++n) {
    if (in.seq_idx) {
      for_each_run(in.seq_idx, n, visit, skip);
      continue;
    }
    const host::Sequence tokens = host::sequence_at(in.cu_seqlens, n, s.tokens);
    if (tokens.begin > covered) skip(host::Sequence{0, covered, tokens.begin});
    visit(Sequence{tokens, n});
    covered = tokens.end;
  }
  if (in.cu_seqlens) skip(host::Sequence{0, covered, s.tokens});
}

/// How one sequence of a forward call reads and writes its state.
struct StateUse {
  /// Its row of `states_before` and `states_after`, or `Slots::kPadding`.
  int64_t slot;
  /// False if its history is zero.
  bool resumes;
  /// In its own slot.
  bool has_drafts;
  Columns columns;
};

inline StateUse state_use(const host::Slots& slots, const CausalConv1d::Inputs<TensorView>& in, const Sizes& s,
                          const Sequence& sequence) {
  const int64_t n = sequence.n;
  const bool resumes = states_before(in) && sequence.first && slots.resumes(n);
  Columns columns = Columns::shifting(s, sequence.length());
  if (slots.speculative())
    columns = Columns::speculative(s, sequence.length(), slots.accepted(n, s.most_accepted()), slots.has_drafts(n));
  if (in.cache_seqlens) columns = Columns::ring(s, sequence.length(), host::index_at(in.cache_seqlens, n), resumes);
  return {slots.slot(n), resumes, slots.has_drafts(n), columns};
}

/// Calls `copy(position, states, slot, column)` for each input that a sequence stores, in an order in which no column
/// of its history is overwritten before it is read.
template <class Copy>
void for_each_stored(const CausalConv1d& op, const CausalConv1d::Inputs<TensorView>& in, const TensorView& after,
                     const Sequence& sequence, const StateUse& state, const Copy& copy) {
  const int64_t n = sequence.n;
  if (const DraftTree tree(serving_of(op, in)); tree.row(n) >= 0) {
    const TensorView windows = draft_row(in.draft_states, tree.row(n));
    for (int64_t t = 0; t < std::min(sequence.length(), tree.length); ++t) {
      for (int64_t column = windows.shape[2] - 1, p = t; column >= 0; --column, p = tree.before(n, p))
        copy(p, windows, t, column);
    }
    return;
  }
  const auto store = [&](int64_t slot, int64_t tokens) {
    const int64_t earlier = sequence.length() - tokens;
    for (int64_t p = state.columns.first(); p < sequence.length(); ++p)
      copy(p - earlier, after, slot, state.columns.target(p));
  };
  const SlotCheckpoints checkpoints(serving_of(op, in));
  if (const int64_t offset = checkpoints.offset_within(n, sequence.length()); offset > 0 && !state.has_drafts)
    store(checkpoints.slot(n), offset);
  if (after && sequence.last) store(state.slot, sequence.length());
}

}  // namespace verglas::conv
