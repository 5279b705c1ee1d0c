#pragma once

#include "verglas/error.h"

namespace verglas {

/// Whether a list such as "a, b" has `name`.
bool has_name(std::string_view comma_separated, std::string_view name);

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
