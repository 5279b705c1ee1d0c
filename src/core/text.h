#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace verglas {

/// The printed forms of `items`, with `separator` between them.
template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

}  // namespace verglas
