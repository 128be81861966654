// Elementary functions, activations and norm statistics, to about f32's precision and without libm.
#ifndef KVPASS_FUNCTIONS_H
#define KVPASS_FUNCTIONS_H

#include "simd.h"

#define LN_2 0.69314718f

#define INTERLEAVED 4  // vectors whose steps are interleaved, to hide each other's latency

// e^x for up to INTERLEAVED vectors of x <= 0, in place; exactly 0 where that would be subnormal.
INLINE void exps_of_negative(const int count, vec *x) {
  const float smallest = -87.0f, rounder = 0x1.8p23f;
  // 2^fraction, by the polynomial of least relative error, 1e-7, that is exact at 0.
  static const float terms[] = {0.00132647274f, 0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
  vec shifted[INTERLEAVED], fraction[INTERLEAVED], series[INTERLEAVED];
  EACH(at, count) shifted[at] = x[at] * (1 / LN_2) + rounder;
  EACH(at, count) fraction[at] = x[at] * (1 / LN_2) - (shifted[at] - rounder), series[at] = splat(terms[0]);
  EACH(term, 5) EACH(at, count) series[at] = series[at] * fraction[at] + terms[term + 1];
  EACH(at, count) {
#ifdef KVPASS_AVX512
    x[at] = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[at], splat(smallest), _CMP_NLT_UQ), series[at], shifted[at] - rounder);
#else
    x[at] = (vec)((uvec)(series[at] * (vec)(((uvec)shifted[at] + 127) << 23)) & ~(uvec)(x[at] < smallest));
#endif
  }
}

INLINE vec exp_of_negative(vec x) {
  exps_of_negative(1, &x);
  return x;
}

// ln x for x >= 1, by the series of 2 atanh((m - 1) / (m + 1)) on the mantissa m.
INLINE float log_of(float x) {
  float mantissa = float_of((bits_of(x) & 0x7fffff) | 0x3f800000);
  float z = (mantissa - 1) / (mantissa + 1), series = 0;
  for (int power = 15; power > 0; power -= 2) series = series * z * z + 2.0f / power;
  return ((int)(bits_of(x) >> 23) - 127) * LN_2 + z * series;
}

INLINE vec absolute(vec x) { return (vec)((uvec)x & 0x7fffffff); }

INLINE vec sigmoid(vec x) {
  vec small = exp_of_negative(-absolute(x));
  return select_lanes((uvec)(x < 0), small, splat(1)) / (1 + small);
}

INLINE vec tanh_of(vec x) {
  // Near 0 the closed form cancels, and a soft cap would multiply that error.
  vec s = x * x;
  vec series = x * (1 + s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835)))));
  return select_lanes((uvec)(s < 0.0625f), series, 2 * sigmoid(2 * x) - 1);
}

// Abramowitz and Stegun's formula 7.1.26 for erfc: absolute error below 1.5e-7.
INLINE vec normal_cdf(vec x) {
  vec t = 1 / (1 + 0.3275911f * 0.70710678f * absolute(x));
  vec tail = 0.5f * exp_of_negative(-0.5f * x * x) * t *
             (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return select_lanes((uvec)(x < 0), tail, 1 - tail);
}

INLINE vec activate(enum activation activation, vec x) {
  switch (activation) {
    case SILU: return x * sigmoid(x);
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return maximum(splat(0), x);
    default: return x;
  }
}

INLINE float mean_of(const float *row, int64_t count) {
  vec sums = {0};
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) sums += load(row + at);
  float sum = sum_lanes(sums);
  for (; at < count; at++) sum += row[at];
  return sum / count;
}

// 1 / sqrt(mean((row - centre)^2) + epsilon)
INLINE float inverse_deviation(const float *row, int64_t count, float centre, float epsilon) {
  vec sums = {0};
  int64_t at = 0;
  for (; at + LANES <= count; at += LANES) sums += (load(row + at) - centre) * (load(row + at) - centre);
  float sum = sum_lanes(sums);
  for (; at < count; at++) sum += (row[at] - centre) * (row[at] - centre);
  return 1 / __builtin_sqrtf(sum / count + epsilon);
}

#endif
