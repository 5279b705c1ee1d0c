// The stages branch on their options at run time. For the usual combinations, the same code is compiled once more with
// the options as constants, which halves its instructions.
#pragma once

#include "ops/matmul/work.h"

namespace verglas::matmul {

/// The options of a chain in bfloat16 whose GLU, if it has one, is SwiGLU in halves.
struct Recipe {
  Format source = Format::none;
  bool copies = false;
  GluPass glu = GluPass::none;
  bool keeps_activated = false;
  int hadamard = 0;
  Format result = Format::none;

  __host__ __device__ constexpr uint32_t code() const {
    return uint32_t(source) | uint32_t(result) << 4 | uint32_t(glu) << 8 | copies << 10 | keeps_activated << 11 |
           hadamard << 12;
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
  const bool fits = s.dtype == DType::bfloat16 && s.options.activation == Activation::swiglu &&
                    s.options.layout == GluLayout::halves && !(s.rotated && s.quantized) &&
                    s.quantized.scale_row_shift == 0;
  return fits ? Recipe{s.source.format, bool(s.copy), s.glu, bool(s.activated), s.hadamard, s.quantized.format}.code()
              : ~0U;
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
  s.options.activation = Activation::swiglu;
  s.options.layout = GluLayout::halves;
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

template <Recipe... Rs>
struct Recipes {
  /// Calls `use` with `e`, an `Epilogue`, or with a copy whose options the compiler knows.
  template <class E, class Use>
  __device__ __forceinline__ static void dispatch(const E& e, Use use) {
    if (!follow(e, use)) use(e);
  }

  __device__ static bool include(uint32_t code) {
    return ((code == std::integral_constant<uint32_t, Rs.code()>::value) || ...);
  }

  /// The second case alone. Gives whether it applies.
  template <class E, class Use>
  __device__ __forceinline__ static bool follow(const E& e, Use use) {
    return (attempt<Rs>(e, use) || ...);
  }

 private:
  template <Recipe R, class E, class Use>
  __device__ __forceinline__ static bool attempt(const E& e, Use& use) {
    constexpr uint32_t kCode = R.code();
    if (e.recipe != kCode) return false;
    E known = e;
    assume_recipe<R>(known);
    known.accumulates = false;
    use(known);
    return true;
  }
};

}  // namespace verglas::matmul

/// On a lambda that is too large for the compiler to inline by itself.
#define VERGLAS_INLINED __attribute__((always_inline))
