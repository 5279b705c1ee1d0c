// The exceptions that Verglas throws.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <variant>

#include "verglas/tensor.h"

namespace verglas {

/// An operand or an option breaks a rule of its op. Nothing has been written.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The rule that was broken is one on dtypes.
class InvalidDType : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// The work is valid, but no engine can run it. The message has every engine's reason.
class NotSupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The GPU driver or runtime reported a failure.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// A part of a text that can be printed without a stream.
using PlainPart = std::variant<std::string_view, char, int, unsigned, long, unsigned long, DType>;

template <class T, class... Types>
constexpr bool kIsOneOf = (std::is_same_v<T, Types> || ...);
template <class T>
constexpr bool kIsText = kIsOneOf<std::decay_t<T>, char*, const char*, std::string, std::string_view>;
template <class T>
constexpr bool kIsPlain = kIsText<T> || kIsOneOf<T, char, int, unsigned, long, unsigned long, DType>;

std::string concat_plain(std::initializer_list<PlainPart> parts);

}  // namespace detail

/// Joins the printed forms of `parts`.
template <class... Parts>
std::string concat(const Parts&... parts) {
  // Each new shape is planned, and making a stream takes as long as configuring a kernel does.
  if constexpr ((detail::kIsPlain<Parts> && ...)) {
    return detail::concat_plain({std::conditional_t<detail::kIsText<Parts>, std::string_view, Parts>(parts)...});
  } else {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }
}

/// Throws `Error` with the joined `parts` unless `condition` holds.
template <class Error = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(concat(parts...));
}

}  // namespace verglas
