#include "verglas/error.h"

#include <charconv>

namespace verglas::detail {
namespace {

constexpr size_t kMostDigits = 20;

void append(std::string& text, std::string_view part) { text += part; }
void append(std::string& text, char part) { text += part; }
void append(std::string& text, DType part) { text += name_of(part); }
void append(std::string& text, std::integral auto part) {
  std::array<char, kMostDigits> digits{};
  text.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), part).ptr - digits.data());
}

}  // namespace

std::string concat_plain(std::initializer_list<PlainPart> parts) {
  constexpr size_t kUsualDigits = 4;
  size_t size = 0;
  for (const PlainPart& part : parts) {
    const auto* words = std::get_if<std::string_view>(&part);
    size += words != nullptr ? words->size() : kUsualDigits;
  }
  std::string text;
  text.reserve(size);
  for (const PlainPart& part : parts) std::visit([&](auto x) { append(text, x); }, part);
  return text;
}

}  // namespace verglas::detail
