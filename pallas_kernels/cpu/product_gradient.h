// Multiplies rows by a weight that is not transposed, which takes a product's gradient back to its inputs.
// Here the weight's rows already lie across the lanes, so they make the panels, and the gradient is broadcast.
#pragma once

#include "quantized.h"
#include "simd.h"

namespace jblend {
namespace {

constexpr int kGradientDepth = 384;  // rows of the weight widened at a time
constexpr int kGradientInputs = 96;  // columns of the weight in one task; widened, they should stay in L2
constexpr int kGradientRows = 384;   // of the gradient, in one task
constexpr int kWeightRowsAhead = 8;  // how far ahead of their widening the weights are fetched
static_assert(kGradientInputs % kTileRows == 0);

using WeightPanels = Floats[kGradientInputs / kTileRows][kGradientDepth * kVectors];

// Widens `depth` rows of `width` weights into panels, and fills the last panel up with zeros.
template <class T>
void widen_into_panels(WeightPanels& panels, const T* weight, int64_t stride, int64_t depth, int64_t width) {
  const int64_t vectors = ceil_div(width, kTileRows) * kVectors;
  for (int64_t i = 0; i < depth; ++i, weight += stride) {
    const uintptr_t ahead = address(weight) + kWeightRowsAhead * stride * sizeof(T);
    for (size_t byte = 0; byte < width * sizeof(T); byte += 64) prefetch(ahead + byte);
    for (int64_t v = 0; v < vectors; ++v) {
      const int64_t left = width - v * kLanes;
      panels[v / kVectors][i * kVectors + v % kVectors] = left > 0 ? load(weight + v * kLanes, left) : Floats{};
    }
  }
}

// Does the same for a quantized weight, from its row `output` and its column `input`.
template <class T>
void dequantize_into_panels(WeightPanels& panels, const ProductGradient& p, int64_t output, int64_t input,
                            int64_t depth, int64_t width) {
  float widened[kGradientInputs] = {};
  for (int64_t i = 0; i < depth; ++i) {
    const uintptr_t ahead = address(p.weight) + ((output + i + kWeightRowsAhead) * p.inputs + input) / kPerElement<T>;
    for (int64_t byte = 0; byte < width / kPerElement<T>; byte += 64) prefetch(ahead + byte);
    widen_row<T>(p, output + i, input, width, widened);
    for (int64_t v = 0; v < ceil_div(width, kTileRows) * kVectors; ++v) {
      panels[v / kVectors][i * kVectors + v % kVectors] = load(widened + v * kLanes);
    }
  }
}

// Adds the products of `depth` columns of the gradient to one panel's `width` columns of `out`, or if `starts`
// overwrites them. It takes up to kColumns rows.
NOINLINE void add_to_rows(const ProductGradient& p, float* out, bool starts, const Floats* panel, const float* gradient,
                          int64_t rows, int64_t depth, int64_t width) {
  const float* factors[kColumns];
  UNROLL for (int c = 0; c < kColumns; ++c) factors[c] = gradient + least(c, rows - 1) * p.outputs;
  Floats sums[kColumns][kVectors];
  UNROLL for (int i = 0; i < kColumns * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
  accumulate(sums, panel, depth, [&](int c, int64_t i) { return factors[c][i]; });
  if (rows >= kColumns && width >= kTileRows) {
    UNROLL for (int c = 0; c < kColumns; ++c) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = out + c * p.inputs + v * kLanes;
        store(to, starts ? sums[c][v] : sums[c][v] + load(to));
      }
    }
    return;
  }
  Floats spilled[kColumns][kVectors];  // indexing `sums` by a variable would keep it out of the registers
  UNROLL for (int c = 0; c < kColumns; ++c) {
    UNROLL for (int v = 0; v < kVectors; ++v) spilled[c][v] = sums[c][v];
  }
  for (int c = 0; c < least(rows, kColumns); ++c) {
    for (int v = 0; v < kVectors && v * kLanes < width; ++v) {
      float* to = out + c * p.inputs + v * kLanes;
      const int64_t left = width - v * kLanes;
      store(to, starts ? spilled[c][v] : spilled[c][v] + load(to, left), left);
    }
  }
}

// Runs one task: the rows [first, stop) of `p.out`, in up to kGradientInputs columns from `input`.
template <class T>
void multiply_back(const ProductGradient& p, int64_t first, int64_t stop, int64_t input, WeightPanels& panels) {
  const int64_t width = least(kGradientInputs, p.inputs - input);
  const int64_t even_depth = ceil_div(p.outputs, ceil_div(p.outputs, kGradientDepth));
  for (int64_t output = 0; output < p.outputs; output += even_depth) {
    const int64_t depth = least(even_depth, p.outputs - output);
    if constexpr (kIsQuantized<T>) {
      dequantize_into_panels<T>(panels, p, output, input, depth, width);
    } else {
      widen_into_panels(panels, weight_row<T>(p, output) + input, p.inputs, depth, width);
    }
    for (int64_t row = first; row < stop; row += kColumns) {
      const float* gradient = p.gradient + row * p.outputs + output;
      for (int64_t column = 0; column < width; column += kTileRows) {
        float* out = p.out + row * p.inputs + input + column;
        add_to_rows(p, out, output == 0, panels[column / kTileRows], gradient, stop - row, depth, width - column);
      }
    }
  }
}

// Computes the product that `p` describes.
bool product_gradient(const ProductGradient& p) {
  if (p.rows * p.inputs == 0) return true;
  if (p.outputs == 0) {
    __builtin_memset(p.out, 0, p.rows * p.inputs * sizeof(float));
    return true;
  }
  WeightPanels* panels = static_cast<WeightPanels*>(scratch(thread_count() * sizeof(WeightPanels)));
  if (!panels) return false;
  const int64_t groups = ceil_div(p.inputs, kGradientInputs);
  int64_t size = kGradientRows;
  while (size > 48 && groups * ceil_div(p.rows, size) < kTasksPerThread * thread_count()) size /= 2;
  const int64_t blocks = ceil_div(p.rows, size);
  size = ceil_div(ceil_div(p.rows, blocks), kColumns) * kColumns;
  parallel_for(blocks * groups, [&](int64_t task, int thread) {
    const int64_t first = task / groups * size, stop = least(first + size, p.rows);
    const int64_t input = task % groups * kGradientInputs;
    with_weight_type(p.type, [&](auto tag) { multiply_back<decltype(tag)>(p, first, stop, input, panels[thread]); });
  });
  return true;
}

}  // namespace
}  // namespace jblend
