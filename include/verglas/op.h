// How an op is declared. An op says what to compute, and nothing of how.
//
//   struct Scale {
//     static constexpr std::string_view kName = "scale";
//     double factor = 1;                       // options
//     VERGLAS_FIELDS(factor)
//     template <class T> struct Inputs  { T x{}, bias{}; VERGLAS_FIELDS(x, bias) };
//     template <class T> struct Outputs { T y{}; VERGLAS_FIELDS(y) };
//     Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;   // checks, and gives the output specs
//   };
//
// T is `Value` in a graph, `Operand` in checks and planning, and `TensorView` at run time. An operand that is left
// default-constructed is absent. These members are optional:
//
//   static constexpr std::string_view kInPlace = "a, b";    the inputs that the op writes
//   static constexpr std::string_view kWindows = "a";       those whose elements may overlap, in ways that it checks
//   std::string_view label() const;                         what messages call the op, if not kName
//   void check_indices(const Inputs<TensorView>&, const HostReader&) const;    rules on the contents of inputs
//   Outputs<Value> expand(Graph&, const Inputs<Value>&) const;    adds the ops that this one consists of, in its place
#pragma once

#include <any>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "verglas/error.h"
#include "verglas/tensor.h"

/// Lists the members of a struct, so that generic code can visit them by position and by name.
#define VERGLAS_FIELDS(...)                                     \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }               \
  auto fields() const { return std::tie(__VA_ARGS__); }

namespace verglas {

class Graph;
class Value;

/// An input or an output of an op in a graph.
struct Operand : TensorSpec {
  /// The op's name for it. Absent operands have one too.
  std::string_view name{};
  /// Operands with the same buffer are views of one tensor, `offset` bytes from its first element.
  int buffer = -1;
  int64_t offset = 0;
  /// False for a value that only the fused kernel at hand uses: it has no memory, and its run-time view is absent.
  bool stored = true;
};

/// Whether two operands are the very same elements in the same arrangement.
bool same_value(const Operand& a, const Operand& b);

/// Gives a view whose contents the host may read, or an absent one when they are not at hand before the run.
using HostReader = std::function<TensorView(const TensorView&)>;

/// An option as a language binding passes it. Enumerators travel by name: an option of enum type E needs a function
/// `enumerator_names(E)` beside it that returns a `std::string_view` such as "first, second", in order of value.
using OptionValue = std::variant<std::monostate, bool, int64_t, double, std::string>;

/// What an option holds.
struct OptionType {
  enum class Kind : uint8_t { boolean, integer, real, dtype, enumerator };
  Kind kind = Kind::boolean;
  /// Whether it may also hold nothing.
  bool optional = false;
};

namespace detail {

std::vector<std::string_view> split_names(std::string_view comma_separated);

/// Builds a VERGLAS_FIELDS struct whose field i is `make(i)`.
template <class Struct, class Make>
Struct make_fields(Make make) {
  Struct result;
  int i = 0;
  std::apply([&](auto&... field) { ((field = make(i++)), ...); }, result.fields());
  return result;
}

template <class T, class Struct>
std::vector<T> list_fields(const Struct& operands) {
  return std::apply([](const auto&... field) { return std::vector<T>{field...}; }, operands.fields());
}

void assign(bool& option, std::string_view name, const OptionValue& value);
void assign(int64_t& option, std::string_view name, const OptionValue& value);
void assign(double& option, std::string_view name, const OptionValue& value);
void assign(DType& option, std::string_view name, const OptionValue& value);
int find_enumerator(std::string_view enumerators, std::string_view name, const OptionValue& value);

template <class Enum>
  requires std::is_enum_v<Enum>
void assign(Enum& option, std::string_view name, const OptionValue& value) {
  option = static_cast<Enum>(find_enumerator(enumerator_names(Enum{}), name, value));
}

template <class T>
void assign(std::optional<T>& option, std::string_view name, const OptionValue& value) {
  option.reset();
  if (!std::holds_alternative<std::monostate>(value)) assign(option.emplace(), name, value);
}

/// The inverse of `assign`.
template <class T>
OptionValue value_of(const T& option) {
  if constexpr (std::is_same_v<T, DType>) {
    return std::string(name_of(option));
  } else if constexpr (std::is_enum_v<T>) {
    return std::string(split_names(enumerator_names(option)).at(static_cast<size_t>(option)));
  } else if constexpr (requires { option.has_value(); }) {
    return option ? value_of(*option) : OptionValue{};
  } else {
    return option;
  }
}

template <class T>
constexpr OptionType option_type_of() {
  using enum OptionType::Kind;
  if constexpr (requires { T{}.has_value(); }) {
    return {option_type_of<typename T::value_type>().kind, true};
  } else {
    return {std::is_same_v<T, bool>    ? boolean
            : std::is_same_v<T, DType> ? dtype
            : std::is_enum_v<T>        ? enumerator
            : std::is_integral_v<T>    ? integer
                                       : real};
  }
}

template <class... Options>
std::vector<OptionType> option_types_of(std::type_identity<std::tuple<Options&...>> /*fields*/) {
  return {option_type_of<Options>()...};
}

/// An op's declaration with its type erased.
struct Schema {
  std::string_view name;
  std::vector<std::string_view> options, inputs, outputs, in_place, windows;
  std::string_view (*label)(const std::any& op) = nullptr;
  void (*set_option)(std::any& op, int index, std::string_view name, const OptionValue& value) = nullptr;
  std::vector<OptionValue> (*option_values)(const std::any& op) = nullptr;
  std::vector<TensorSpec> (*infer)(const std::any& op, std::span<const Operand> inputs) = nullptr;
  void (*check_indices)(const std::any& op, const std::function<TensorView(int)>& input, const HostReader&) = nullptr;
  std::vector<Value> (*expand)(const std::any& op, Graph& graph, const Value* inputs) = nullptr;
  std::vector<OptionType> option_types;
};

template <class O>
Schema make_schema() {
  using Inputs = typename O::template Inputs<Operand>;
  using Views = typename O::template Inputs<TensorView>;
  Schema schema;
  schema.name = O::kName;
  schema.options = split_names(O::kFieldNames);
  schema.option_types = option_types_of(std::type_identity<decltype(std::declval<O&>().fields())>{});
  schema.inputs = split_names(Inputs::kFieldNames);
  schema.outputs = split_names(O::template Outputs<Operand>::kFieldNames);
  schema.set_option = [](std::any& op, int index, std::string_view name, const OptionValue& value) {
    std::apply([&](auto&... option) { ((index-- == 0 ? assign(option, name, value) : void()), ...); },
               std::any_cast<O&>(op).fields());
  };
  schema.option_values = [](const std::any& op) {
    return std::apply([](const auto&... option) { return std::vector<OptionValue>{value_of(option)...}; },
                      std::any_cast<const O&>(op).fields());
  };
  schema.infer = [](const std::any& op, std::span<const Operand> inputs) {
    const auto named = make_fields<Inputs>([&](int i) { return inputs[i]; });
    return list_fields<TensorSpec>(std::any_cast<const O&>(op).infer(named));
  };
  if constexpr (requires { O::kInPlace; }) schema.in_place = split_names(O::kInPlace);
  if constexpr (requires { O::kWindows; }) schema.windows = split_names(O::kWindows);
  if constexpr (requires { &O::label; }) {
    schema.label = [](const std::any& op) { return std::any_cast<const O&>(op).label(); };
  }
  if constexpr (requires { &O::check_indices; }) {
    schema.check_indices = [](const std::any& op, const std::function<TensorView(int)>& input, const HostReader& read) {
      std::any_cast<const O&>(op).check_indices(make_fields<Views>(input), read);
    };
  }
  if constexpr (requires { &O::expand; }) {
    schema.expand = [](const std::any& op, Graph& graph, const auto* inputs) {
      const auto named = make_fields<typename O::template Inputs<Value>>([&](int i) { return inputs[i]; });
      return list_fields<Value>(std::any_cast<const O&>(op).expand(graph, named));
    };
  }
  return schema;
}

template <class O>
const Schema& schema_of() {
  static const Schema schema = make_schema<O>();
  return schema;
}

}  // namespace detail

template <class O>
concept OpDeclaration = requires { O::kName; };

/// Any op, with its options.
class Op {
 public:
  template <OpDeclaration O>
  explicit Op(O options) : schema_(&detail::schema_of<O>()), options_(std::move(options)) {}

  std::string_view name() const { return schema_->name; }
  /// What messages call this op.
  std::string_view label() const { return schema_->label != nullptr ? schema_->label(options_) : name(); }
  std::span<const std::string_view> option_names() const { return schema_->options; }
  std::span<const OptionType> option_types() const { return schema_->option_types; }
  /// One for each option name.
  std::vector<OptionValue> option_values() const { return schema_->option_values(options_); }
  std::span<const std::string_view> input_names() const { return schema_->inputs; }
  std::span<const std::string_view> output_names() const { return schema_->outputs; }
  /// Whether the op writes its input number `input` in place.
  bool writes(int input) const;

  template <OpDeclaration O>
  const O& as() const {
    return std::any_cast<const O&>(options_);
  }
  void set_option(std::string_view option, const OptionValue& value);

  /// Checks the inputs and gives one spec for each output name.
  std::vector<TensorSpec> infer(std::span<const Operand> inputs) const;
  /// Checks the contents of the index operands. `input(i)` gives input number i.
  void check_indices(const std::function<TensorView(int)>& input, const HostReader& read) const;

 private:
  friend class Graph;

  const detail::Schema* schema_;
  std::any options_;
};

}  // namespace verglas
