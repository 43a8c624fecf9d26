// Reads weights that are kept as codes with scales. pallas_kernels/quantized.py describes their layout.
#pragma once

#include <type_traits>

#include "simd.h"

namespace jblend {
namespace {

enum class Int8 : int8_t {};
enum class Float8 : uint8_t {};  // e4m3
enum class Int4 : uint8_t {};    // a byte of two codes

constexpr int kRun = 32;  // 4-bit codes lie in runs of this many
constexpr int kInt4Zero = 8;

template <class T>
constexpr bool kIsQuantized = sizeof(T) == 1;
template <class T>
constexpr int kPerElement = std::is_same_v<T, Int4> ? 2 : 1;  // weights in one T

// Calls `body` with a value of the weights' type.
template <class Body>
INLINE auto with_weight_type(WeightType type, const Body& body) {
  switch (type) {
    case WeightType::kBfloat16: return body(Bfloat16{});
    case WeightType::kFloat16: return body(Float16{});
    case WeightType::kInt8: return body(Int8{});
    case WeightType::kFloat8: return body(Float8{});
    case WeightType::kInt4: return body(Int4{});
    default: return body(float{});
  }
}

// Returns where a row of the weight starts. `p` is a Product or a ProductGradient.
template <class T, class Arguments>
INLINE const T* weight_row(const Arguments& p, int64_t row) {
  return static_cast<const T*>(p.weight) + row * (p.inputs / kPerElement<T>);
}

// Returns `p` with a weight that starts at this row of its own.
template <class T, class Arguments>
INLINE Arguments from_row(Arguments p, int64_t row) {
  p.weight = weight_row<T>(p, row);
  if (p.scales.values) p.scales.values += row * p.scales.groups;
  if (p.scales.zeros) p.scales.zeros += row * p.scales.groups;
  return p;
}

// `signed_bytes` reads kLanes bytes into the lanes. `float8_over_256` reads as many e4m3 numbers: moved into the
// bits of a float16, whose exponent has another bias, each is exactly 1/256 of its value.
#if defined(__AVX512F__)
INLINE __m128i bytes(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
INLINE Ints signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(bytes(from))); }
INLINE Floats float8_over_256(const void* from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepi8_epi16(bytes(from)), 7) & _mm256_set1_epi16(~0x4000));
}
#elif defined(__AVX2__)
INLINE __m128i bytes(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
INLINE Ints signed_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(bytes(from))); }
INLINE Floats float8_over_256(const void* from) {
  return _mm256_cvtph_ps(_mm_slli_epi16(_mm_cvtepi8_epi16(bytes(from)), 7) & _mm_set1_epi16(~0x4000));
}
#else
INLINE Ints signed_bytes(const void* from) {
  int8_t narrow __attribute__((vector_size(kLanes)));
  __builtin_memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Ints);
}
INLINE Floats float8_over_256(const void* from) {
  const Ints bits = signed_bytes(from), size = bits & 0x7f;
  const Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-17f);
  const Ints normal = (size << 20) + ((127 - 15) << 23);
  return Floats((size < 8 ? subnormal : normal) | (bits & INT32_MIN));
}
#endif

// Each `load_codes` returns the kLanes codes, less `zero`, from a multiple of kLanes in a row or in a run.
INLINE Floats load_codes(const Int8* row, int64_t input, int) {
  return __builtin_convertvector(signed_bytes(row + input), Floats);
}
INLINE Floats load_codes(const Float8* row, int64_t input, int) { return float8_over_256(row + input); }
INLINE Floats load_codes(const Int4* row, int64_t input, int zero) {
  const Ints pairs = signed_bytes(row + input / kRun * (kRun / 2) + input % (kRun / 2));
  return __builtin_convertvector((pairs >> (input & kRun / 2 ? 4 : 0) & 15) - zero, Floats);
}

// Returns what the result of `load_codes` is multiplied by. `index` counts the groups of all rows.
template <class T>
INLINE float scale_at(const Scales& scales, int64_t index) {
  return scales.values[index] * (std::is_same_v<T, Float8> ? 256 : 1);
}

INLINE int zero_at(const Scales& scales, int64_t index) { return scales.zeros ? scales.zeros[index] : kInt4Zero; }

// Returns one weight. Only groups that end inside a vector come here.
template <class T, class Arguments>
float one_weight(const Arguments& p, int64_t row, int64_t input) {
  const int64_t index = row * p.scales.groups + input / p.scales.group;
  const T* codes = weight_row<T>(p, row);
  const bool is_paired = kPerElement<T> == 2;
  T padded[kRun] = {codes[is_paired ? input / kRun * (kRun / 2) + input % (kRun / 2) : input]};
  const Floats first = load_codes(padded, is_paired ? input & kRun / 2 : 0, zero_at(p.scales, index));
  return first[0] * scale_at<T>(p.scales, index);
}

// Writes `count` weights of a row as float32, from an input that is a multiple of kLanes.
// Zeros fill the last vector up.
template <class T, class Arguments>
INLINE void widen_row(const Arguments& p, int64_t row, int64_t input, int64_t count, float* to) {
  const T* from = weight_row<T>(p, row);
  int64_t i = 0;
  if constexpr (!kIsQuantized<T>) {
    for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + input + i));
    if (i < count) store(to + i, load(from + input + i, count - i));
  } else if (p.scales.group % kLanes == 0) {
    const Scales scales = p.scales;
    for (int64_t group = input / scales.group; i < count; ++group) {
      const float scale = scale_at<T>(scales, row * scales.groups + group);
      const int zero = zero_at(scales, row * scales.groups + group);
      const int64_t stop = least(count, (group + 1) * scales.group - input);
      for (; i < stop; i += kLanes) store(to + i, load_codes(from, input + i, zero) * scale);
    }
  } else {
    for (; i < ceil_div(count, kLanes) * kLanes; ++i) to[i] = i < count ? one_weight<T>(p, row, input + i) : 0;
  }
}

// Adds C rows of the weight times R rows of `x` to `sums`, with the inputs across the lanes.
// Groups must be whole runs. Meanwhile it prefetches from `ahead`, as fast as it reads.
template <int R, int C, class T>
INLINE void add_whole_runs(Floats (&sums)[C][R], const Product& p, const float* x, int64_t output, uintptr_t ahead) {
  constexpr int kRunBytes = kRun / kPerElement<T>;
  const Scales scales = p.scales;
  const int64_t inputs = p.inputs, row_bytes = inputs / kPerElement<T>;
  const T* run = weight_row<T>(p, output);
  for (int64_t group = 0; group < scales.groups; ++group) {
    float scale[C];
    int zero[C];
    UNROLL for (int c = 0; c < C; ++c) {
      scale[c] = scale_at<T>(scales, (output + c) * scales.groups + group);
      zero[c] = zero_at(scales, (output + c) * scales.groups + group);
    }
    Floats unscaled[C] = {};  // one row is scaled once a group; more rows have no registers for that
    for (const float* stop = x + scales.group; x < stop; x += kRun, run += kRunBytes) {
      UNROLL for (int c = 0; c < C; ++c) {
        if (c * kRunBytes % 64 == 0) prefetch(ahead);
        ahead += kRunBytes;
      }
      UNROLL for (int i = 0; i < kRun; i += kLanes) {
        UNROLL for (int c = 0; c < C; ++c) {
          const Floats codes = load_codes(run + c * row_bytes, i, zero[c]);
          if constexpr (R == 1) {
            unscaled[c] += codes * load(x + i);
          } else {
            const Floats w = codes * scale[c];
            UNROLL for (int r = 0; r < R; ++r) sums[c][r] += w * load(x + r * inputs + i);
          }
        }
      }
    }
    if constexpr (R == 1) {
      UNROLL for (int c = 0; c < C; ++c) sums[c][0] += unscaled[c] * scale[c];
    }
  }
}

// Returns the product of a row of the weight with `x`, for groups of any size.
template <class T>
NOINLINE float dot_product_of_any_groups(const Product& p, const float* x, int64_t output) {
  constexpr int kPiece = 256;
  float widened[kPiece];
  Floats sum = {};
  for (int64_t input = 0; input < p.inputs; input += kPiece) {
    const int64_t count = least(kPiece, p.inputs - input);
    widen_row<T>(p, output, input, count, widened);
    for (int64_t i = 0; i < count; i += kLanes) sum += load(widened + i) * load(x + input + i, count - i);
  }
  return sum_of_lanes(sum);
}

// Computes C outputs of R rows as dot products with a quantized weight, and prefetches from `ahead`.
template <int R, int C, class T>
INLINE void quantized_dot_products(const Product& p, int64_t row, int64_t output, uintptr_t ahead) {
  const float* x = p.x + row * p.inputs;
  float* out = p.out + row * p.outputs + output;
  if (p.scales.group % kRun) {
    for (int i = 0; i < R * C; ++i) {
      out[i / C * p.outputs + i % C] = dot_product_of_any_groups<T>(p, x + i / C * p.inputs, output + i % C);
    }
    return;
  }
  Floats sums[C][R] = {};
  add_whole_runs<R, C, T>(sums, p, x, output, ahead);
  UNROLL for (int c = 0; c < C; ++c) {
    UNROLL for (int r = 0; r < R; ++r) out[r * p.outputs + c] = sum_of_lanes(sums[c][r]);
  }
}

}  // namespace
}  // namespace jblend
