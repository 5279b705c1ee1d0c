// The convolution of one channel, and its gradients.
#pragma once

#include <vector>

#include "host/elements.h"

namespace verglas::reference {

using Signal = std::vector<double>;

/// x[index..., :].
template <class... Index>
Signal row_of(const TensorView& x, Index... index) {
  Signal values(x.shape[-1]);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = host::at(x, index..., i);
  return values;
}

template <class... Index>
void put_row(const TensorView& x, const Signal& values, Index... index) {
  for (int64_t i = 0; i < std::ssize(values); ++i) host::put(x, values[i], index..., i);
}

/// Calls `visit(t, j, s)` for each term weight[j] x[s] of each output t.
template <class Visit>
void for_each_term(int64_t length, int64_t width, const Visit& visit) {
  for (int64_t t = 0; t < length; ++t) {
    for (int64_t j = std::max<int64_t>(width - 1 - t, 0); j < width; ++j) visit(t, j, t - (width - 1) + j);
  }
}

inline Signal convolve(const Signal& x, const Signal& weight) {
  Signal y(x.size());
  for_each_term(std::ssize(x), std::ssize(weight), [&](int64_t t, int64_t j, int64_t s) { y[t] += weight[j] * x[s]; });
  return y;
}

/// Returns dx, and adds to `dweight`.
inline Signal convolve_backward(const Signal& x, const Signal& weight, const Signal& dy, Signal& dweight) {
  Signal dx(x.size());
  for_each_term(std::ssize(x), std::ssize(weight), [&](int64_t t, int64_t j, int64_t s) {
    dx[s] += weight[j] * dy[t];
    dweight[j] += x[s] * dy[t];
  });
  return dx;
}

}  // namespace verglas::reference
