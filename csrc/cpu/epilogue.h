// activation(accumulators * scale + bias) + residual, in float32, rounded once.
#pragma once

#include "cpu/elements.h"

namespace mmaops::cpu {
namespace {

// Coefficients go from the highest power down.
template <class... Coefficients>
MMAOPS_INLINE VecF32 evaluate_polynomial(VecF32 x, float first, Coefficients... coefficients) {
  VecF32 y = splat(first);
  ((y = multiply_add(y, x, splat(coefficients))), ...);
  return y;
}

// e^x as 2^n e^r, with |r| <= ln(2) / 2. Zero below e^-87.7, infinite above e^88.4.
MMAOPS_INLINE VecF32 exp(VecF32 x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;  // n * kLn2High is exact.
  x = clamp(x, splat(-88), splat(89));
  const VecF32 n = round(x * kLog2E);
  const VecF32 r = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  const VecF32 power = VecF32((round_to_ints(n) + 127) << 23);
  return evaluate_polynomial(r, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f) * power;
}

MMAOPS_INLINE VecF32 multiply_by_sigmoid(VecF32 x, VecF32 argument) {
  return x / (1 + exp(-argument));
}

// The normal distribution's tail beyond |x| is e^(-x^2 / 2) t P(t). P is a least-squares fit,
// within 5e-7 of it relatively, so that negative inputs keep their precision too.
MMAOPS_INLINE VecF32 gelu(VecF32 x) {
  const VecF32 t = 1 / multiply_add(abs(x), splat(0.28f), splat(1));
  const VecF32 fit =
      evaluate_polynomial(t, 0.0240324571f, -0.144569172f, 0.256831081f, -0.103046194f,
                          0.155686821f, 0.0854347126f, 0.114057677f, 0.111572437f);
  const VecF32 tail = exp(x * x * -0.5f) * t * fit;
  return x * (x < 0 ? tail : 1 - tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
MMAOPS_INLINE VecF32 gelu_tanh(VecF32 x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
  return multiply_by_sigmoid(x, x * multiply_add(x * x, splat(kCubic), splat(kLinear)));
}

MMAOPS_NOINLINE void apply_activation(Activation activation, FloatRows accumulators, int row_count,
                                      int column_count) {
  const auto apply = [&](const auto& f) {
    for (int i = 0; i < row_count; ++i) {
      for (int j = 0; j < column_count; j += kLanes) {
        store(accumulators[i] + j, f(load_vector(accumulators[i] + j)));
      }
    }
  };
  if (activation == Activation::kRelu) apply([](VecF32 x) { return max(VecF32{}, x); });
  if (activation == Activation::kGelu) apply([](VecF32 x) { return gelu(x); });
  if (activation == Activation::kGeluTanh) apply([](VecF32 x) { return gelu_tanh(x); });
  if (activation == Activation::kSilu) apply([](VecF32 x) { return multiply_by_sigmoid(x, x); });
}

// Each operand starts at the first element of a block of the result.
struct Epilogue {
  Matrix scale, bias, residual, out;
  Activation activation;

  // Transforms `values` in place, as the part of the block that starts at its element (i, j). It
  // makes a pass for each operand, so that no loop branches on a dtype.
  MMAOPS_INLINE void transform(FloatRows values, int i, int j, int row_count,
                               int column_count) const {
    const auto multiply = [](VecF32 x, VecF32 y) { return x * y; };
    if (scale.data) combine_block(scale.offset_by(i, j), row_count, column_count, values, multiply);
    if (bias.data) add_block(bias.offset_by(i, j), row_count, column_count, values);
    if (activation != Activation::kNone) {
      apply_activation(activation, values, row_count, column_count);
    }
    if (residual.data) add_block(residual.offset_by(i, j), row_count, column_count, values);
  }

  // Transforms and stores the whole block, as many rows at a time as stay in L1.
  MMAOPS_NOINLINE void apply(FloatRows accumulators, int total_row_count, int column_count) const {
    constexpr int kPassFloats = 2048;
    const int step = max(1, kPassFloats / column_count);
    for (int i = 0; i < total_row_count;
         i += step, accumulators = accumulators.offset_by(step, 0)) {
      const int row_count = min(step, total_row_count - i);
      transform(accumulators, i, 0, row_count, column_count);
      const Matrix to = out.offset_by(i, 0);
      if (to.data != accumulators.as_matrix().data) {
        store_block(accumulators, row_count, column_count, to);
      }
    }
  }
};

}  // namespace
}  // namespace mmaops::cpu
