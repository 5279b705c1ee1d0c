#pragma once

#include "verglas/error.h"

namespace verglas {

/// The printed forms of `items`, with `separator` between them.
template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += concat(before, item);
    before = separator;
  }
  return text;
}

}  // namespace verglas
