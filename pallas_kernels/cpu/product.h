// Multiplies float32 rows by weights that stay in the checkpoint's type. simd.h says what a panel is.
#pragma once

#include "quantized.h"
#include "simd.h"

namespace jblend {
namespace {

constexpr int kMostOutputs = 64;             // rows of the weight in one task
constexpr int kMostPanels = 8;               // in one task
constexpr int64_t kPanelBytes = 768 * 1024;  // of a task's panels, which should stay in L2
constexpr int kDepth = 1024;                 // inputs widened at a time, which should stay in L1
constexpr int kPrefetchBytes = 8192;         // how far ahead of a dot product its weights are fetched

// Returns silu(gate) * up.
INLINE Floats gated(Floats gate, Floats up) { return gate / (1 + exp2(-larger(splat(-127), gate * kLog2E))) * up; }

// Computes C outputs of R rows as dot products, with the inputs across the lanes.
template <int R, int C, class T>
INLINE void plain_dot_products(const Product& p, int64_t row, int64_t output) {
  const float* x = p.x + row * p.inputs;
  const T* weight = static_cast<const T*>(p.weight) + output * p.inputs;
  uintptr_t ahead = address(weight + C * p.inputs) + kPrefetchBytes;
  Floats sums[C][R] = {};
  const auto add = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    UNROLL for (int c = 0; c < C; ++c) {
      if (c * kLanes * sizeof(T) % 64 == 0) prefetch(ahead);
      ahead += kLanes * sizeof(T);
      const Floats w = load(weight + c * p.inputs + i, count);
      UNROLL for (int r = 0; r < R; ++r) sums[c][r] += w * load(x + r * p.inputs + i, count);
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= p.inputs; i += kLanes) add(i, kLanes);
  if (i < p.inputs) add(i, p.inputs - i);
  UNROLL for (int c = 0; c < C; ++c) {
    UNROLL for (int r = 0; r < R; ++r) p.out[(row + r) * p.outputs + output + c] = sum_of_lanes(sums[c][r]);
  }
}

template <int R, int C, class T>
INLINE void dot_products(const Product& p, int64_t row, int64_t output) {
  if constexpr (kIsQuantized<T>) {
    quantized_dot_products<R, C, T>(p, row, output, address(weight_row<T>(p, output + C)) + kPrefetchBytes);
  } else {
    plain_dot_products<R, C, T>(p, row, output);
  }
}

// Computes the C outputs from `output` for every row, up to four rows at a time.
template <int C, class T>
void dot_products_of_all_rows(const Product& p, int64_t output) {
  int64_t row = 0;
  for (; kColumns >= 8 && row + 4 <= p.rows; row += 4) dot_products<4, C, T>(p, row, output);
  for (; row + 2 <= p.rows; row += 2) dot_products<2, C, T>(p, row, output);
  if (row < p.rows) dot_products<1, C, T>(p, row, output);
}

// Multiplies rows that are too few to fill a vector, as in decoding. The time goes to reading the weights.
template <class T>
bool few_rows(const Product& p) {
  if (p.gated) {
    Product both = p;
    both.gated = false;
    both.outputs = 2 * p.outputs;
    both.out = static_cast<float*>(scratch(p.rows * both.outputs * sizeof(float)));
    if (!both.out || !few_rows<T>(both)) return false;
    for (int64_t row = 0; row < p.rows; ++row) {
      for (int64_t i = 0; i < p.outputs; i += kLanes) {
        const float* gate = both.out + row * both.outputs + i;
        const int64_t left = p.outputs - i;
        store(p.out + row * p.outputs + i, gated(load(gate, left), load(gate + p.outputs, left)), left);
      }
    }
    return true;
  }
  constexpr int kOutputs = 16;  // of one task
  parallel_for(ceil_div(p.outputs, kOutputs), [&](int64_t task, int) {
    const int64_t stop = least((task + 1) * kOutputs, p.outputs);
    int64_t output = task * kOutputs;
    for (; output + 4 <= stop; output += 4) dot_products_of_all_rows<4, T>(p, output);
    for (; output < stop; ++output) dot_products_of_all_rows<1, T>(p, output);
  });
  return true;
}

using Widened = float[kColumns][kDepth + 16];  // the padding spreads the rows over the cache's sets
using Results = Floats[kMostPanels][kMostOutputs * kVectors];

struct Workspace {  // of one thread
  Results results, ups;
  Widened widened;
};

// One task's share: the panels [first, stop) of x, against `outputs` rows of the weight from `output`.
struct Task {
  int64_t first, stop, output, outputs;
};

// Adds the products of `depth` inputs to kColumns columns of the panel `out`, or if `starts` overwrites them.
// Meanwhile it prefetches from `ahead`, `pace` bytes for each input.
template <int V>
NOINLINE void add_to_panel(Floats* out, bool starts, const Floats* panel, const Widened& weights, int64_t depth,
                           uintptr_t ahead, int64_t pace) {
  Floats sums[kColumns][V];
  UNROLL for (int i = 0; i < kColumns * V; ++i) sums[i / V][i % V] = Floats{};
  accumulate(sums, panel, depth, [&](int c, int64_t i) {
    if (c == 0) prefetch(ahead + i * pace);
    return weights[c][i];
  });
  if (!starts) {
    UNROLL for (int i = 0; i < kColumns * V; ++i) sums[i / V][i % V] += out[i];
  }
  UNROLL for (int i = 0; i < kColumns * V; ++i) out[i] = sums[i / V][i % V];
}

// Computes a task's `results` with the weight's rows from `first`, and meanwhile fetches the rows that follow those.
template <class T>
void multiply(const Product& p, const Floats* packed, const Task& task, int64_t first, Widened& widened,
              Results& results) {
  const int64_t even_depth = ceil_div(ceil_div(p.inputs, ceil_div(p.inputs, kDepth)), kLanes) * kLanes;
  const int64_t pace = ceil_div(kColumns * sizeof(T) / kPerElement<T>, task.stop - task.first);
  uintptr_t ahead = address(weight_row<T>(p, first + task.outputs));
  for (int64_t input = 0; input < p.inputs; input += even_depth) {
    const int64_t depth = least(even_depth, p.inputs - input);
    for (int64_t column = 0; column < task.outputs; column += kColumns) {
      for (int c = 0; c < kColumns; ++c) {
        widen_row<T>(p, first + least(column + c, task.outputs - 1), input, depth, widened[c]);
      }
      for (int64_t panel = task.first; panel < task.stop; ++panel, ahead += depth * pace) {
        const int64_t first_row = panel * kTileRows;
        if (input == 0 && column % 16 == 0) {  // the lines of `out` that these results will go to
          for (int64_t row = first_row; row < first_row + kTileRows; ++row) {
            prefetch(address(p.out) + (row * p.outputs + task.output + column) * sizeof(float));
          }
        }
        with_vectors_for(p.rows - first_row, [&](auto vectors) {
          constexpr int V = decltype(vectors)::value;
          const Floats* rows = packed + panel * p.inputs * kVectors + input * V;
          add_to_panel<V>(results[panel - task.first] + column * V, input == 0, rows, widened, depth, ahead, pace);
        });
      }
    }
  }
}

// Runs one task: multiplies, applies the gate if there is one, and transposes the panels back into `p.out`.
template <class T>
void run(const Product& p, const Floats* packed, const Task& task, Workspace& space) {
  multiply<T>(p, packed, task, task.output, space.widened, space.results);
  if (p.gated) multiply<T>(p, packed, task, p.outputs + task.output, space.widened, space.ups);
  for (int64_t panel = task.first; panel < task.stop; ++panel) {
    const int64_t row = panel * kTileRows;
    Floats *results = space.results[panel - task.first], *ups = space.ups[panel - task.first];
    with_vectors_for(p.rows - row, [&](auto vectors) {
      constexpr int V = decltype(vectors)::value;
      for (int64_t i = 0; p.gated && i < task.outputs * V; ++i) results[i] = gated(results[i], ups[i]);
      const auto row_at = [&](int64_t i) { return p.out + (row + i) * p.outputs + task.output; };
      from_panel<V>(results, row_at, p.rows - row, task.outputs);
    });
  }
}

// Multiplies many rows, as in prefill. The rows go across the lanes, so x is transposed into panels first.
template <class T>
bool many_rows(const Product& p) {
  const int64_t panels = ceil_div(p.rows, kTileRows);
  const int64_t panel_bytes = p.inputs * kVectors * sizeof(Floats);
  Workspace* spaces = static_cast<Workspace*>(scratch(thread_count() * sizeof(Workspace) + panels * panel_bytes));
  if (!spaces) return false;
  Floats* packed = reinterpret_cast<Floats*>(spaces + thread_count());
  constexpr int kPart = 256;  // inputs of one panel that one task transposes
  const int64_t parts = ceil_div(p.inputs, kPart);
  parallel_for(panels * parts, [&](int64_t task, int) {
    const int64_t panel = task / parts, row = panel * kTileRows, input = task % parts * kPart;
    with_vectors_for(p.rows - row, [&](auto vectors) {
      constexpr int V = decltype(vectors)::value;
      const auto row_at = [&](int64_t i) { return p.x + (row + i) * p.inputs + input; };
      Floats* part = packed + panel * p.inputs * kVectors + input * V;
      to_panel<V>(part, row_at, p.rows - row, least(kPart, p.inputs - input));
    });
  });

  const int64_t blocks = ceil_div(panels, clamp(kPanelBytes / panel_bytes, 1, kMostPanels));
  int64_t size = kMostOutputs;
  while (size > 16 && blocks * p.outputs / size < 2 * kTasksPerThread * thread_count()) size /= 2;
  const int64_t groups = ceil_div(p.outputs, size);
  parallel_for(blocks * groups, [&](int64_t index, int thread) {
    const int64_t block = index / groups, output = index % groups * size;
    const Task task{panels * block / blocks, panels * (block + 1) / blocks, output, least(size, p.outputs - output)};
    run<T>(p, packed, task, spaces[thread]);
  });
  return true;
}

// Computes the product for weights of type T.
template <class T>
bool product_of(const Product& p) {
  return p.rows <= kFewRows || p.inputs == 0 ? few_rows<T>(p) : many_rows<T>(p);
}

// Computes the product that `p` describes.
bool product(const Product& p) {
  return with_weight_type(p.type, [&](auto tag) { return product_of<decltype(tag)>(p); });
}

}  // namespace
}  // namespace jblend
