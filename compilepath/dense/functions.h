// Elementary functions. None has a branch or calls the C library, so a loop over any of them is vectorised.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-trapping-math")
#if defined(__AVX512F__)
#pragma GCC target("prefer-vector-width=512")
#endif
// A bucket is a truncated float, so the program's own operations must each round as torch's do.
#define ROUNDED __attribute__((noinline, optimize("no-trapping-math", "fp-contract=off")))
#else
#pragma clang fp contract(off)
#define ROUNDED
#endif

#if defined(__FMA__) || defined(__aarch64__)
#define FMA(a, b, c) __builtin_fmaf(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

typedef float float32;
typedef int32_t int32;
typedef int64_t int64;
typedef int32_t flag;  // as wide as a float, so that both fill the same lanes

constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

template <typename To, typename From>
INLINE To bits_as(From from) { return __builtin_bit_cast(To, from); }

// As in torch, a NaN goes through.
template <typename T>
INLINE T min_of(T a, T b) { return (b < a) | (b != b) ? b : a; }
template <typename T>
INLINE T max_of(T a, T b) { return (a < b) | (b != b) ? b : a; }
template <typename T>
INLINE T abs_of(T x) { return x < 0 ? -x : x; }

// The divisor is positive.
template <typename T>
INLINE T floor_divide_of(T a, T b) { return a / b - (a % b < 0); }
template <typename T>
INLINE T remainder_of(T a, T b) { return a % b + (a % b < 0 ? b : 0); }

INLINE float sqrt_of(float x) { return __builtin_sqrtf(x); }
INLINE float floor_of(float x) { return __builtin_floorf(x); }

// Gives 0 where the result would be subnormal: those numbers slow every later product.
INLINE float exp_of(float x) {
  constexpr float ROUNDER = 12582912;  // adding it leaves the nearest integer in the low bits
  const float inside = x < -86.5f ? -86.5f : x > 89.0f ? 89.0f : x;
  const float shifted = FMA(inside, 1.44269504f, ROUNDER), twos = shifted - ROUNDER;
  const float r = FMA(twos, 2.12194440e-4f, FMA(twos, -0.693359375f, inside));
  float series = FMA(r, 1.0f / 5040, 1.0f / 720);
  series = FMA(FMA(FMA(series, r, 1.0f / 120), r, 1.0f / 24), r, 1.0f / 6);
  series = FMA(FMA(FMA(series, r, 0.5f), r, 1.0f), r, 1.0f);
  const float half_power = bits_as<float>((bits_as<uint32_t>(shifted) + 126) << 23);
  return x < -86.5f ? 0.0f : series * 2 * half_power;
}

// In float64, so that the rounded result is the nearest float32 and buckets begin where torch's do.
INLINE float log_of(float x) {
  const float normal = x < 0x1p-126f ? x * 0x1p24f : x;
  const int32_t twos = (int32_t)(bits_as<uint32_t>(normal) - 0x3f3504f3) >> 23;  // leaves a factor within √2 of 1
  const double factor = bits_as<float>(bits_as<uint32_t>(normal) - ((uint32_t)twos << 23));
  const double s = (factor - 1) / (factor + 1), z = s * s;
  const double series = 1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * (1. / 9 + z * (1. / 11 + z * (1. / 13))))));
  const float result = (x < 0x1p-126f ? twos - 24 : twos) * 0.6931471805599453 + 2 * s * series;
  const float special = x == 0 ? -INF : x < 0 ? NOT_A_NUMBER : x;
  return (x > 0) & (x < INF) ? result : special;
}

INLINE float sigmoid_of(float x) { return 1 / (1 + exp_of(-x)); }

INLINE float tanh_of(float x) {
  const float z = x * x, near_zero = x * (1 + z * (-1.0f / 3 + z * (2.0f / 15 + z * (-17.0f / 315 + z * (62.0f / 2835)))));
  const float elsewhere = 1 - 2 / (exp_of(2 * x) + 1);
  return z < 0.0625f ? near_zero : elsewhere;
}

// Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
INLINE float erf_of(float x) {
  const float t = 1 / (1 + 0.3275911f * abs_of(x));
  const float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return __builtin_copysignf(1 - series * exp_of(-x * x), x);
}
