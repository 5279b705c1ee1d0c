// The stages branch on their options at run time. For the usual combinations, the same code is compiled once more with
// the options as constants, which halves its instructions.
#pragma once

#include "ops/matmul/work.h"

namespace verglas::matmul {

/// The options of a chain in bfloat16, whose GLU, if it has one, is gated.
struct Recipe {
  Format source = Format::none;
  bool copies = false;
  GluPass glu = GluPass::none;
  bool keeps_activated = false;
  int hadamard = 0;
  Format result = Format::none;
  Activation activation = Activation::swiglu;
  GluLayout layout = GluLayout::halves;

  /// With gpt-oss's activation and layout.
  constexpr Recipe clamped() const {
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

constexpr Recipe kPlain{.copies = true};
constexpr Recipe kSwiglu{.glu = GluPass::forward, .keeps_activated = true};
constexpr Recipe kSwigluForTraining{.copies = true, .glu = GluPass::forward, .keeps_activated = true};
constexpr Recipe kSwigluBackward{.glu = GluPass::backward, .keeps_activated = true};
constexpr Recipe kSwigluToFp8{.glu = GluPass::forward, .result = Format::fp8_block};
constexpr Recipe kSwigluToRotatedNvfp4{.glu = GluPass::forward, .hadamard = 16, .result = Format::nvfp4};

/// The code of the recipe that the work follows, or one that no recipe has.
inline uint32_t recipe_code(const Work& work) {
  const Stages& s = work.stages;
  if (s.dtype != DType::bfloat16 || (s.rotated && s.quantized) || s.quantized.scale_row_shift != 0) return ~0U;
  return Recipe{s.source.format,    bool(s.copy),         s.glu,           bool(s.activated), s.hadamard,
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

/// Overwrites options with the values that they already have.
template <Recipe R>
__device__ __forceinline__ void assume_recipe(Stages& s) {
  s.dtype = DType::bfloat16;
  s.glu = R.glu;
  s.options.activation = R.activation;
  s.options.layout = R.layout;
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

/// What the compiler knows of a chain: that it follows `R`, or nothing.
template <Recipe R>
struct Following {
  static constexpr bool kIsKnown = true;
  static constexpr Recipe kRecipe = R;
};
struct AnyRecipe {
  static constexpr bool kIsKnown = false;
  static constexpr Recipe kRecipe{};
};

template <Recipe... Rs>
struct Recipes {
  /// Calls `use(e, AnyRecipe)` with an `Epilogue`, or `use(copy, Following<R>)` with its options as constants.
  template <class E, class Use>
  __device__ __forceinline__ static void dispatch(const E& e, Use use) {
    if (!follow(e, use)) use(e, AnyRecipe{});
  }

  __device__ static bool include(uint32_t code) {
    return ((code == std::integral_constant<uint32_t, Rs.code()>::value) || ...);
  }

  /// The second case alone. Gives whether it applies. In a loop, a zero that the compiler cannot foresee keeps it from
  /// hoisting what follows from `e`, which it would then spill.
  template <class E, class Use>
  __device__ __forceinline__ static bool follow(const E& e, Use use, int unknown_zero = 0) {
    return (attempt<Rs>(e, use, unknown_zero) || ...);
  }

 private:
  template <Recipe R, class E, class Use>
  __device__ __forceinline__ static bool attempt(const E& e, Use& use, int unknown_zero) {
    constexpr uint32_t kCode = R.code();
    if (e.recipe != kCode) return false;
    E known = *(&e + unknown_zero);
    assume_recipe<R>(known);
    known.accumulates = false;
    use(known, Following<R>{});
    return true;
  }
};

}  // namespace verglas::matmul
