// Defines vectors for the instruction set being compiled, and the micro-kernel that products and attention share.
//
// Everything is in an unnamed namespace, and no function of the standard library is instantiated. Otherwise the linker
// could hand the AVX-512 copy of a function to a CPU without it.
#pragma once

#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jblend {
namespace {

// The micro-kernel holds kVectors x kColumns sums, which with its operands must fit in the vector registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kColumns = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kColumns = 4;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kColumns = 8;
#else
constexpr int kLanes = 4, kColumns = 4;
#endif
constexpr int kVectors = 3;
constexpr int kTileRows = kVectors * kLanes;
constexpr int kFewRows = kLanes / 2;  // so few would leave most lanes idle, and take dot products instead
constexpr int kTasksPerThread = 8;    // at least, so that the threads finish together
constexpr float kLog2E = 1.44269504f;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return most(low, least(x, high)); }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // `b` where either is NaN

// Prefetches take integers, since they may run past the end of an array.
INLINE uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// Calls `body(task, thread)` for every task below `tasks`, on the thread pool.
template <class Body>
void parallel_for(int64_t tasks, const Body& body) {
  const auto call = [](const void* body, int64_t task, int thread) { (*static_cast<const Body*>(body))(task, thread); };
  run_tasks(tasks, call, &body);
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with the number of vectors that hold `rows`, as a compile-time constant.
template <class Body>
INLINE void with_vectors_for(int64_t rows, const Body& body) {
  if (rows <= kLanes) return body(Constant<1>{});
  if (rows <= 2 * kLanes) return body(Constant<2>{});
  body(Constant<3>{});
}

// Each `load` reads kLanes numbers and widens them to float32, which is exact.
INLINE Floats load(const float* from) {
  Floats x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

#if defined(__AVX512F__)
INLINE __m256i halves(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
INLINE Floats load(const Bfloat16* from) { return Floats(Bits(_mm512_cvtepu16_epi32(halves(from))) << 16); }
INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(halves(from)); }
#elif defined(__AVX2__)
INLINE __m128i halves(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
INLINE Floats load(const Bfloat16* from) { return Floats(Bits(_mm256_cvtepu16_epi32(halves(from))) << 16); }
INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(halves(from)); }
#else
INLINE Bits halves(const void* from) {
  uint16_t narrow __attribute__((vector_size(2 * kLanes)));
  __builtin_memcpy(&narrow, from, sizeof narrow);
  return __builtin_convertvector(narrow, Bits);
}
INLINE Floats load(const Bfloat16* from) { return Floats(halves(from) << 16); }
INLINE Floats load(const Float16* from) {
  const Bits bits = halves(from);
  const Ints size = Ints(bits & 0x7fff);
  const Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Ints normal = (size << 13) + ((127 - 15) << 23);
  const Ints not_finite = (size << 13) | 0x7f800000;
  return Floats(Bits(size < 0x400 ? subnormal : size < 0x7c00 ? normal : not_finite) | (bits & 0x8000) << 16);
}
#endif

// Loads `count` numbers. The lanes past them are zero.
template <class T>
NOINLINE Floats load_some(const T* from, int64_t count) {
  T some[kLanes] = {};
  for (int lane = 0; lane < count; ++lane) some[lane] = from[lane];
  return load(some);
}

// Loads a whole vector, or only `count` numbers if fewer are left.
template <class T>
INLINE Floats load(const T* from, int64_t count) {
  return count >= kLanes ? load(from) : load_some(from, count);
}

// Stores a whole vector, or only its first `count` lanes.
INLINE void store(float* to, Floats x, int64_t count = kLanes) {
  if (count >= kLanes) {
    __builtin_memcpy(to, &x, sizeof x);
  } else {
    const Floats spilled = x;
    __builtin_memcpy(to, &spilled, count * sizeof(float));
  }
}

// Interleaves the lanes of the first halves of `a` and `b`; with Half = 1, of their second halves.
template <int Half, int... Lane>
INLINE Floats zip(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(Half * kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

template <int Half>
INLINE Floats zip(Floats a, Floats b) {
  return zip<Half>(a, b, std::make_integer_sequence<int, kLanes>{});
}

INLINE float sum_of_lanes(Floats x) {
  UNROLL for (int left = kLanes; left > 1; left /= 2) x = zip<0>(x, x) + zip<1>(x, x);
  return x[0];
}

// Returns the vector whose lane i is the sum of the lanes of `square[i]`. It overwrites `square`.
INLINE Floats sums_of_lanes(Floats (&square)[kLanes]) {
  UNROLL for (int left = kLanes / 2; left > 0; left /= 2) {
    UNROLL for (int i = 0; i < left; ++i) {
      square[i] = zip<0>(square[i], square[i + left]) + zip<1>(square[i], square[i + left]);
    }
  }
  return square[0];
}

INLINE float largest_lane(Floats x) {
  UNROLL for (int left = kLanes; left > 1; left /= 2) x = larger(zip<0>(x, x), zip<1>(x, x));
  return x[0];
}

// Transposes a kLanes x kLanes matrix in place.
INLINE void transpose(Floats (&square)[kLanes]) {
  UNROLL for (int left = kLanes; left > 1; left /= 2) {
    Floats next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = zip<0>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip<1>(square[i], square[i + kLanes / 2]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Fills a panel from the rows that start at `row_at(row)`, times `scale`. Lanes past `rows` are zero.
// A panel is up to kTileRows rows of a matrix, transposed: `panel[column * V + v]` has kLanes rows across its lanes.
template <int V, class RowAt>
void to_panel(Floats* panel, const RowAt& row_at, int64_t rows, int64_t columns, float scale = 1) {
  for (int v = 0; v < V; ++v, rows -= kLanes) {
    const float* starts[kLanes];
    for (int i = 0; i < least(rows, kLanes); ++i) starts[i] = row_at(v * kLanes + i);
    const auto one_square = [&](int64_t first, int64_t height, int64_t width) __attribute__((always_inline)) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? load(starts[i] + first, width) * scale : Floats{};
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < width) panel[(first + i) * V + v] = square[i];
      }
    };
    int64_t first = 0;
    for (; rows >= kLanes && first + kLanes <= columns; first += kLanes) one_square(first, kLanes, kLanes);
    for (; first < columns; first += kLanes) one_square(first, rows, columns - first);
  }
}

// Writes a panel back to the rows that start at `row_at(row)`: the reverse of `to_panel`.
template <int V, class RowAt>
void from_panel(const Floats* panel, const RowAt& row_at, int64_t rows, int64_t columns) {
  for (int v = 0; v < V; ++v, rows -= kLanes) {
    float* starts[kLanes];
    for (int i = 0; i < least(rows, kLanes); ++i) starts[i] = row_at(v * kLanes + i);
    const auto one_square = [&](int64_t first, int64_t height, int64_t width) __attribute__((always_inline)) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = i < width ? panel[(first + i) * V + v] : Floats{};
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < height) store(starts[i] + first, square[i], width);
      }
    };
    int64_t first = 0;
    for (; rows >= kLanes && first + kLanes <= columns; first += kLanes) one_square(first, kLanes, kLanes);
    for (; first < columns; first += kLanes) one_square(first, rows, columns - first);
  }
}

// Computes sums[c] += scalar(c, i) * panel[i], over i < count. This is the micro-kernel.
// Weights, keys and values are the scalars. They are only ever broadcast, so they need no transposing.
template <int V, int C, class Scalar>
INLINE void accumulate(Floats (&sums)[C][V], const Floats* panel, int64_t count, const Scalar& scalar) {
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i) {
    UNROLL for (int c = 0; c < C; ++c) {
      const float factor = scalar(c, i);
      UNROLL for (int v = 0; v < V; ++v) sums[c][v] += factor * panel[i * V + v];
    }
  }
}

// Returns 2 ** x for x below 128, within 3e-7 of its value. It is exactly zero from -127 down, and NaN stays NaN.
INLINE Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding this leaves round(x) + 127 in the lowest bits
  x = larger(splat(-127), x);
  const Floats rounded = x + kRounder;
  const Floats f = x - (rounded - kRounder);
  const Floats power =
      1 + f * (0.693146978f + f * (0.240222421f + f * (0.0555073374f + f * (0.00967151281f + f * 0.00132647272f))));
  return power * Floats(Bits(rounded) << 23);
}

}  // namespace
}  // namespace jblend
