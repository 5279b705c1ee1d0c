#include "serving/models.h"

namespace verglas::test {
namespace {

constexpr DType kBf16 = DType::bfloat16, kFp16 = DType::float16, kFp32 = DType::float32;

// x may have several rows for each token.
Array gathered(const Array& x, const std::vector<int64_t>& path, int64_t tokens) {
  const int64_t rows = x.shape[1] / tokens;
  Dims shape = x.shape;
  shape[1] = rows * std::ssize(path);
  const Array result = Array::empty(kFp32, shape);
  for (int64_t i = 0; i < std::ssize(path); ++i)
    result.slice(1, i * rows, (i + 1) * rows).assign(x.slice(1, path[i] * rows, (path[i] + 1) * rows));
  return result;
}

StateKind conv_states(int64_t channels, DType dtype) {
  return {"conv_pool", "conv_state", "final_conv_state", "conv_draft_states", {channels, kConvWidth - 1}, dtype, true};
}

StateKind recurrent_states(const Dims& shape, DType dtype) {
  return {"state_pool", "initial_state", "final_state", "draft_states", shape, dtype};
}

Model delta_mixer(int64_t tokens, bool is_kda, Random& random) {
  const int64_t heads = 2, keys = 64, values = is_kda ? 64 : 128, channels = 2 * keys + heads * values;
  const int64_t gates = is_kda ? heads * keys : heads;
  const DType dtype = is_kda ? kFp16 : kBf16;
  const DeltaMixer op{.variant = is_kda ? DeltaVariant::kimi_delta_attention : DeltaVariant::gated_delta_net,
                      .k_heads = 1,
                      .key_size = keys,
                      .state_v_first = !is_kda};
  // KDA has a norm, and GDN none.
  return {.name = is_kda ? "KDA's mixer" : "GDN's mixer",
          .op = Op(op),
          .result = "y",
          .parameters = {{"conv_weight", random.normal(dtype, {channels, kConvWidth}, 0.5)},
                         {"A_log", random.uniform(kFp32, {heads}, 0, 1)},
                         {"dt_bias", random.uniform(kFp32, {gates}, -5, -4)},
                         {"norm_weight", is_kda ? random.uniform(kFp32, {values}, 1, 2) : Array{}}},
          .by_token = {{"projection", random.normal(dtype, {1, tokens, (is_kda ? heads * values : 0) + channels})},
                       {"beta", random.normal(dtype, {1, tokens, heads})},
                       {"g", random.normal(dtype, {1, tokens, gates})}},
          .states = {conv_states(channels, dtype), is_kda ? recurrent_states({heads, keys, values}, kFp16)
                                                          : recurrent_states({heads, values, keys}, kFp32)},
          .tokens = tokens};
}

Model delta_product(int64_t tokens, Random& random) {
  const DeltaRule op{
      .variant = DeltaVariant::gated_delta_product, .use_qk_l2norm_in_kernel = true, .num_householder = 2};
  return {.name = "GDP",
          .op = Op(op),
          .result = "o",
          .parameters = {},
          .by_token = {{"q", random.normal(kBf16, {1, tokens, 1, 32})},
                       {"k", random.normal(kBf16, {1, 2 * tokens, 1, 32})},
                       {"v", random.normal(kBf16, {1, 2 * tokens, 1, 24})},
                       {"g", random.uniform(kFp32, {1, tokens, 1}, -0.05, 0)},
                       {"beta", random.uniform(kFp32, {1, 2 * tokens, 1}, 0, 1)}},
          .states = {recurrent_states({1, 32, 24}, kFp16)},
          .tokens = tokens};
}

Model mamba2_mixer(int64_t tokens, Random& random) {
  const int64_t heads = 8, size = 8, state_size = 16, channels = heads * size + 2 * state_size;
  return {.name = "Mamba-2's mixer",
          .op = Op(Mamba2Mixer{.head_size = size}),
          .result = "y",
          .parameters = {{"conv_weight", random.normal(kBf16, {channels, kConvWidth}, 0.5)},
                         {"A", random.uniform(kFp32, {heads}, -1, -0.5)},
                         {"dt_bias", random.uniform(kFp32, {heads}, -4, -3)}},
          .by_token = {{"projection", random.normal(kBf16, {1, tokens, heads * size + channels + heads})}},
          .states = {conv_states(channels, kFp32), recurrent_states({heads, size, state_size}, kBf16)},
          .tokens = tokens};
}

}  // namespace

std::unique_ptr<Execution> Model::execute(const Target& target, Arrays inputs) const {
  inputs.insert(parameters.begin(), parameters.end());
  std::vector<Array> operands;
  for (const std::string_view input : op.input_names()) operands.push_back(inputs[std::string(input)]);
  return test::execute(target, op, operands, std::vector<Array>(op.output_names().size()));
}

Arrays Model::alone(const std::vector<int64_t>& path, const std::vector<Array>& initial) const {
  Model one = *this;
  one.op.set_option("output_final_state", true);
  Arrays inputs;
  for (const auto& [input, x] : by_token) inputs[input] = gathered(x, path, tokens);
  for (size_t i = 0; i < states.size(); ++i) inputs[states[i].initial] = initial[i].to(kFp32);
  return one.execute(reference(), inputs)->run();
}

std::vector<Model> serving_models(int64_t tokens) {
  Random random(1);
  return {delta_mixer(tokens, false, random), delta_mixer(tokens, true, random), delta_product(tokens, random),
          mamba2_mixer(tokens, random)};
}

}  // namespace verglas::test
