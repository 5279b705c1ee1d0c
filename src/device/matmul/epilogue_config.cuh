// The epilogue ops branch on their options at run time. For the usual configurations the same code is compiled once
// more with the options as constants, which halves its instructions.
#pragma once

#include "ops/matmul/work.h"

namespace verglas::matmul {

/// The options of a chain in bfloat16, whose GLU, if it has one, is gated and has no `lower_limit`.
struct EpilogueConfig {
  Format source = Format::none;
  bool copies = false;
  GluPass glu = GluPass::none;
  bool keeps_activated = false;
  int hadamard = 0;
  Format result = Format::none;
  Activation activation = Activation::swiglu;
  GluLayout layout = GluLayout::halves;

  /// With gpt-oss's activation and layout.
  constexpr EpilogueConfig clamped() const {
    return {source, copies, glu, keeps_activated, hadamard, result, Activation::clamped_swiglu, GluLayout::interleaved};
  }

  /// Whether a run takes so few instructions that a loop over runs should be unrolled.
  __host__ __device__ constexpr bool is_short() const {
    return glu != GluPass::backward && activation == Activation::swiglu && result == Format::none;
  }

  __host__ __device__ constexpr uint32_t code() const {
    return uint32_t(source) | uint32_t(result) << 4 | uint32_t(glu) << 8 | copies << 10 | keeps_activated << 11 |
           hadamard << 12 | uint32_t(activation) << 20 | uint32_t(layout) << 24;
  }
};

constexpr EpilogueConfig kPlain{.copies = true};
constexpr EpilogueConfig kSwiglu{.glu = GluPass::forward, .keeps_activated = true};
constexpr EpilogueConfig kSwigluForTraining{.copies = true, .glu = GluPass::forward, .keeps_activated = true};
constexpr EpilogueConfig kSwigluBackward{.glu = GluPass::backward, .keeps_activated = true};
constexpr EpilogueConfig kSwigluToFp8{.glu = GluPass::forward, .result = Format::fp8_block};
constexpr EpilogueConfig kSwigluToFp8ForTraining{.copies = true, .glu = GluPass::forward, .result = Format::fp8_block};
constexpr EpilogueConfig kSwigluToRotatedNvfp4{.glu = GluPass::forward, .hadamard = 16, .result = Format::nvfp4};

/// The code of the config that the work follows, or one that no config has.
inline uint32_t config_code(const Work& work) {
  const EpilogueOps& s = work.epilogue;
  if (s.dtype != DType::bfloat16 || (s.rotated && s.quantized) || s.quantized.scale_row_shift != 0) return ~0U;
  if (s.options.value_floor != -s.options.limit) return ~0U;
  if (s.quantized.format == Format::fp8_block && s.width % 16 != 0) return ~0U;
  return EpilogueConfig{s.source.format,    bool(s.copy),         s.glu,           bool(s.activated), s.hadamard,
                        s.quantized.format, s.options.activation, s.options.layout}
      .code();
}

template <Format F>
__device__ __forceinline__ void assume_matrix(Matrix& m, bool present) {
  constexpr Encoding kEncoding = encoding_of(F);
  constexpr DType kDType = F == Format::none ? DType::bfloat16 : dtype_of(kEncoding.data);
  m.format = F;
  m.encoding = kEncoding;
  m.dtype = present ? kDType : DType::none;
}

/// Overwrites the options with the values that they already have, so that the compiler knows them as constants.
template <EpilogueConfig R>
__device__ __forceinline__ void assume_config(EpilogueOps& s) {
  s.dtype = DType::bfloat16;
  s.glu = R.glu;
  s.options.activation = R.activation;
  s.options.layout = R.layout;
  s.options.value_floor = -s.options.limit;
  s.hadamard = R.hadamard;
  assume_matrix<R.source>(s.source, true);
  assume_matrix<Format::none>(s.copy, R.copies);
  assume_matrix<Format::none>(s.activated, R.keeps_activated);
  assume_matrix<Format::none>(s.c, R.glu == GluPass::backward);
  assume_matrix<Format::none>(s.dc, R.glu == GluPass::backward);
  assume_matrix<Format::none>(s.rotated, R.hadamard != 0 && R.result == Format::none);
  assume_matrix<R.result>(s.quantized, R.result != Format::none);
  s.quantized.scale_row_shift = 0;
}

/// What the compiler knows of an epilogue: that its options are those of `R`, or nothing. Code that this rules out is
/// not instantiated. The optimiser would remove it too, but that takes most of a kernel's time to compile.
template <EpilogueConfig R>
struct StaticConfig {
  static constexpr bool kIsKnown = true;
  static constexpr EpilogueConfig kConfig = R;
  static constexpr bool kMayActivate = R.glu == GluPass::forward, kMayDifferentiate = R.glu == GluPass::backward;
  static constexpr bool kMayRotate = R.hadamard != 0, kMayQuantize = R.result != Format::none;

  template <class Use>
  __device__ __forceinline__ static void with_formula(const GluOptions& /*options*/, Use use) {
    static_assert(R.activation == Activation::swiglu || R.activation == Activation::clamped_swiglu);
    use(std::conditional_t<R.activation == Activation::swiglu, formula::Swiglu, formula::ClampedSwiglu>{});
  }
};
struct RuntimeConfig {
  static constexpr bool kIsKnown = false;
  static constexpr EpilogueConfig kConfig{};
  static constexpr bool kMayActivate = true, kMayDifferentiate = true, kMayRotate = true, kMayQuantize = true;

  template <class Use>
  __device__ __forceinline__ static void with_formula(const GluOptions& options, Use use) {
    matmul::with_formula(options, use);
  }
};

template <EpilogueConfig... Configs>
struct EpilogueConfigs {
  /// Calls `use(e, RuntimeConfig)` with an `Epilogue`, or `use(copy, StaticConfig<R>)` with its options as constants.
  template <class E, class Use>
  __device__ __forceinline__ static void dispatch(const E& e, Use use) {
    if (!follow(e, use)) use(e, RuntimeConfig{});
  }

  __device__ static bool include(uint32_t code) {
    return ((code == std::integral_constant<uint32_t, Configs.code()>::value) || ...);
  }

  /// Only the static case of `dispatch`. Returns whether one of the configs applied. In a loop, pass an opaque zero: it
  /// keeps the compiler from hoisting values that it derives from `e`, which it would then spill.
  template <class E, class Use>
  __device__ __forceinline__ static bool follow(const E& e, Use use, int unknown_zero = 0) {
    return (attempt<Configs>(e, use, unknown_zero) || ...);
  }

 private:
  template <EpilogueConfig R, class E, class Use>
  __device__ __forceinline__ static bool attempt(const E& e, Use& use, int unknown_zero) {
    constexpr uint32_t kCode = R.code();
    if (e.config != kCode) return false;
    E known = *(&e + unknown_zero);
    assume_config<R>(known);
    known.accumulates = false;
    use(known, StaticConfig<R>{});
    return true;
  }
};

}  // namespace verglas::matmul
