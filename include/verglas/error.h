// The exceptions that Verglas throws.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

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

/// Joins the printed forms of `parts`.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws `Error` with the joined `parts` unless `condition` holds.
template <class Error = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw Error(concat(parts...));
}

}  // namespace verglas
