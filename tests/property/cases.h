// Random valid calls of every op.
#pragma once

#include "support/run.h"

namespace verglas::test {

struct Case {
  template <OpDeclaration O>
  Case(const O& op, const InputArrays<O>& inputs) : op(op), inputs(detail::list_fields<Array>(inputs)) {}

  Op op;
  /// One for each of the op's input names.
  std::vector<Array> inputs;
};

class Draw : public Random {
 public:
  using Random::Random;

  bool chance() { return integer(0, 1) == 0; }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, std::ssize(choices) - 1)];
  }
  template <class Enum>
  Enum enumerator(int first = 0) {
    return static_cast<Enum>(integer(first, std::ssize(detail::split_names(enumerator_names(Enum{}))) - 1));
  }

  DType floating() { return among({DType::bfloat16, DType::float16, DType::float32}); }
  /// Up to `most`, and often a multiple of 8, which the kernels' vector paths need.
  int64_t size(int64_t most) { return chance() ? integer(1, most) : 8 * integer(1, most / 8); }
  /// The same, and sometimes zero.
  int64_t count(int64_t most) { return integer(0, 9) == 0 ? 0 : integer(1, most); }

  /// Normal values of any float dtype.
  Array floats(const Dims& shape) { return normal(floating(), shape); }
  Array maybe(const Array& x) { return chance() ? x : Array{}; }
  /// int32 or int64, from `least` to `most`.
  Array indices(const Dims& shape, int64_t least, int64_t most) {
    return Array::generate(among({DType::int32, DType::int64}), shape, [&](int64_t) { return integer(least, most); });
  }
  /// `count` values up to `most` that never fall.
  Array offsets(int64_t count, int64_t most) {
    std::vector<double> values = indices({count}, 0, most).values();
    std::ranges::sort(values);
    return Array::of(among({DType::int32, DType::int64}), values);
  }
};

using Makers = std::map<std::string_view, std::function<Case(Draw&)>>;

// By op name.
Makers sequence_makers();
Makers expert_makers();

/// Throws `std::out_of_range` for an op that has no maker.
inline Case make_case(std::string_view op, Draw& draw) {
  Makers makers = sequence_makers();
  makers.merge(expert_makers());
  return makers.at(op)(draw);
}

/// Gives each input a random layout.
void rearrange(Case& call, Draw& draw);

inline bool has_indices(const Array& x) {
  return (x.dtype == DType::int32 || x.dtype == DType::int64) && x.elements() > 0;
}

/// A copy of indices in which one is small, huge or the same as another.
Array with_a_wild_index(const Array& x, Draw& draw);

/// Changes one thing about a call, which may or may not leave it valid, and says what.
std::string mutate(Case& call, Draw& draw);

}  // namespace verglas::test
