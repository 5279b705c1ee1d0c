#include "verglas/op.h"

#include <algorithm>

#include "core/extent.h"
#include "core/text.h"

namespace verglas {
namespace {

std::string describe(const OptionValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  if (const auto* integer = std::get_if<int64_t>(&value)) return concat(*integer);
  if (const auto* number = std::get_if<double>(&value)) return concat(*number);
  if (const auto* text = std::get_if<std::string>(&value)) return concat('"', *text, '"');
  return "none";
}

// Removes the first name from a list, and returns it. It is empty if there is none.
std::string_view take_name(std::string_view& comma_separated) {
  const auto separates = [](char x) { return x == ',' || x == ' '; };
  const auto* begin = std::ranges::find_if_not(comma_separated, separates);
  const auto* end = std::find_if(begin, comma_separated.end(), separates);
  comma_separated = {end, comma_separated.end()};
  return {begin, end};
}

template <class T>
const T& expect(std::string_view kind, std::string_view name, const OptionValue& value) {
  if (const T* held = std::get_if<T>(&value)) return *held;
  throw InvalidArgument(concat(name, " is ", describe(value), ", but it must be ", kind));
}

// Runs `check`, and puts the op's label before the message of any error.
template <class Check>
auto labelled(const Op& op, Check check) {
  try {
    return check();
  } catch (const InvalidDType& error) {
    throw InvalidDType(concat(op.label(), ": ", error.what()));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(concat(op.label(), ": ", error.what()));
  }
}

}  // namespace

namespace detail {

std::vector<std::string_view> split_names(std::string_view comma_separated) {
  std::vector<std::string_view> names;
  for (std::string_view name; !(name = take_name(comma_separated)).empty();) names.push_back(name);
  return names;
}

void assign(bool& option, std::string_view name, const OptionValue& value) {
  option = expect<bool>("true or false", name, value);
}

void assign(int64_t& option, std::string_view name, const OptionValue& value) {
  option = expect<int64_t>("an integer", name, value);
}

void assign(double& option, std::string_view name, const OptionValue& value) {
  const auto* integer = std::get_if<int64_t>(&value);
  option = integer != nullptr ? static_cast<double>(*integer) : expect<double>("a number", name, value);
}

void assign(DType& option, std::string_view name, const OptionValue& value) {
  option = dtype_named(expect<std::string>("the name of a dtype", name, value));
  if (option == DType::none)
    throw InvalidDType(concat(name, " is ", describe(value), ", which is not a supported dtype"));
}

int find_enumerator(std::string_view enumerators, std::string_view name, const OptionValue& value) {
  const auto* text = std::get_if<std::string>(&value);
  std::string_view rest = enumerators;
  for (int number = 0; text != nullptr && !rest.empty(); ++number) {
    if (take_name(rest) == *text) return number;
  }
  throw InvalidArgument(concat(name, " is ", describe(value), ", but it must be one of ", enumerators));
}

}  // namespace detail

bool has_name(std::string_view comma_separated, std::string_view name) {
  while (!comma_separated.empty()) {
    if (take_name(comma_separated) == name) return true;
  }
  return false;
}

bool same_value(const Operand& a, const Operand& b) {
  return a && b && a.buffer == b.buffer && a.offset == b.offset && same_layout(a, b);
}

bool Op::writes(int input) const { return std::ranges::count(schema_->in_place, schema_->inputs[input]) > 0; }

void Op::set_option(std::string_view option, const OptionValue& value) {
  labelled(*this, [&] {
    const auto found = std::ranges::find(schema_->options, option);
    if (found == schema_->options.end()) {
      throw InvalidArgument(concat("there is no option ", option, "; the options are ", join(schema_->options)));
    }
    schema_->set_option(options_, static_cast<int>(found - schema_->options.begin()), option, value);
  });
}

std::vector<TensorSpec> Op::infer(std::span<const Operand> inputs) const {
  return labelled(*this, [&] {
    const Operand* first = nullptr;
    for (const Operand& input : inputs) {
      if (!input) continue;
      if (first == nullptr) first = &input;
      require(input.device == first->device, input.name, " is on ", input.device, ", but ", first->name, " is on ",
              first->device, "; all operands must be on one device");
    }
    return schema_->infer(options_, inputs);
  });
}

void Op::check_indices(const std::function<TensorView(int)>& input, const HostReader& read) const {
  if (schema_->check_indices != nullptr) labelled(*this, [&] { schema_->check_indices(options_, input, read); });
}

}  // namespace verglas
