// Takes the gradient of attention's output back to the queries, the keys and the values.
// A tile computes its scores again, for all its keys at once, so nothing of the forward pass need be kept.
#pragma once

#include "attention.h"
#include "scores.h"

namespace jblend {
namespace {

constexpr int kMostShares = 8;  // of a plane's tiles; each has its own sums for the keys and the values

// One thread's memory. A panel has a column for each key that the tile visits, or for each of head_dim.
struct GradientSpace {
  static int64_t key_panel_size(const PagedQueries& q) { return (q.page_size + kBlockKeys) * kVectors; }
  static int64_t rows_size(const PagedQueries& q) { return kTileRows * ceil_div(q.head_dim, kLanes); }
  static int64_t size(const PagedQueries& q) { return 2 * key_panel_size(q) + 5 * rows_size(q); }
  GradientSpace(const PagedQueries& q, Floats* memory)
      : weights(memory), slopes(weights + key_panel_size(q)), query_panel(slopes + key_panel_size(q)),
        output_panel(query_panel + rows_size(q)), query_sums(output_panel + rows_size(q)),
        query_rows(query_sums + rows_size(q)), output_rows(query_rows + rows_size(q)) {}

  Floats* weights;       // a panel: the scores, and then their softmax
  Floats* slopes;        // a panel: the gradient of the weights, and then that of the scores
  Floats* query_panel;
  Floats* output_panel;  // the gradient of the output
  Floats* query_sums;    // a panel: the gradient of the queries
  Floats* query_rows;    // the queries, as `copy_rows` lays them out
  Floats* output_rows;   // the gradient of the output, likewise
};

// Copies a tile's rows of `array`, which is shaped as the queries, in strips of up to kVectors vectors of head_dim.
// The strip from column `first` starts at `strips[first / kLanes * kTileRows]`, and has one row after another.
void copy_rows(Floats* strips, const PagedQueries& q, const float* array, const Tile& tile, int64_t plane) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float* from = array + index_of(q, plane, tile.first_row + row) * q.head_dim;
    for (int64_t first = 0; first < q.head_dim; first += kTileRows) {
      const int64_t vectors = least(kVectors, ceil_div(q.head_dim - first, kLanes));
      Floats* to = strips + first / kLanes * kTileRows + row * vectors;
      for (int64_t v = 0; v < vectors; ++v) to[v] = load(from + first + v * kLanes, q.head_dim - first - v * kLanes);
    }
  }
}

// Fills the panel `slopes` with the product of each of a block's values and the output's gradient.
template <int V>
NOINLINE void weight_gradients(const AttentionGradient& a, const Block& block, const Floats* output, Floats* slopes) {
  for (int first = 0; first < block.count; first += kColumns) {
    const float* values[kColumns];
    UNROLL for (int c = 0; c < kColumns; ++c) values[c] = a.values + block.offsets[first + c];
    Floats sums[kColumns][V];
    UNROLL for (int i = 0; i < kColumns * V; ++i) sums[i / V][i % V] = Floats{};
    accumulate(sums, output, a.head_dim, [&](int c, int64_t i) { return values[c][i]; });
    UNROLL for (int i = 0; i < kColumns * V; ++i) slopes[first * V + i] = sums[i / V][i % V];
  }
}

// Turns scores into their softmax, and the softmax's gradient into that of the unscaled scores, both in place.
template <int V>
void softmax_gradient(Floats* weights, Floats* slopes, int64_t keys, float scale) {
  Floats peak[V], total[V], mean[V];
  UNROLL for (int v = 0; v < V; ++v) peak[v] = splat(kNoPeak), total[v] = mean[v] = Floats{};
  for (int64_t i = 0; i < keys * V; i += V) {
    UNROLL for (int v = 0; v < V; ++v) peak[v] = larger(weights[i + v], peak[v]);
  }
  for (int64_t i = 0; i < keys * V; i += V) {
    UNROLL for (int v = 0; v < V; ++v) {
      weights[i + v] = exp2(weights[i + v] - peak[v]);
      total[v] += weights[i + v];
      mean[v] += weights[i + v] * slopes[i + v];
    }
  }
  Floats share[V];
  UNROLL for (int v = 0; v < V; ++v) share[v] = 1 / larger(splat(1e-30f), total[v]), mean[v] *= share[v];
  for (int64_t i = 0; i < keys * V; i += V) {
    UNROLL for (int v = 0; v < V; ++v) {
      weights[i + v] *= share[v];
      slopes[i + v] = weights[i + v] * (slopes[i + v] - mean[v]) * scale;
    }
  }
}

// Adds a strip's rows to the `sums` of each key of a block, weighted by that key's column of the panel `factors`.
// A key's sums are `stride` vectors long, and the strip is W vectors wide.
template <int V, int W>
NOINLINE void add_strip_to_keys(Floats* sums, int64_t stride, const Floats* strip, int64_t rows, const Floats* factors,
                                const Block& block) {
  for (int first = 0; first < block.count; first += kColumns) {
    const float* columns = reinterpret_cast<const float*>(factors + first * V);
    Floats added[kColumns][W];
    UNROLL for (int i = 0; i < kColumns * W; ++i) added[i / W][i % W] = Floats{};
    accumulate(added, strip, rows, [&](int c, int64_t row) { return columns[c * V * kLanes + row]; });
    UNROLL for (int c = 0; c < kColumns; ++c) {
      if (first + c >= block.count) break;
      UNROLL for (int w = 0; w < W; ++w) sums[block.positions[first + c] * stride + w] += added[c][w];
    }
  }
}

// Does `add_strip_to_keys` for all the strips that `copy_rows` made.
template <int V>
void add_to_keys(Floats* sums, int64_t head_dim, const Floats* strips, int64_t rows, const Floats* factors,
                 const Block& block) {
  for (int64_t first = 0; first < head_dim; first += kTileRows) {
    with_vectors_for(head_dim - first, [&](auto vectors) {
      const Floats* strip = strips + first / kLanes * kTileRows;
      add_strip_to_keys<V, decltype(vectors)::value>(sums + first / kLanes, ceil_div(head_dim, kLanes), strip, rows,
                                                     factors, block);
    });
  }
}

// Calls `body(block, index)` for each block of a tile's keys, with the count of the keys before it. Returns the total.
template <class Body>
int64_t for_each_block(const PagedQueries& q, const Tile& tile, int64_t plane, const Body& body) {
  KeyWalk walk(q, tile, plane, nullptr, 0, tile.any.stop);
  Block block;
  int64_t keys = 0;
  for (walk.next(block); block.count; keys += block.count, walk.next(block)) body(block, keys);
  return keys;
}

// Writes the gradient of one tile's queries, and adds to those of the keys and of the values.
template <int V>
void tile_gradient(const AttentionGradient& a, const Tile& tile, int64_t plane, const GradientSpace& space,
                   Floats* key_sums, Floats* value_sums) {
  const auto offset_of = [&](int64_t row) { return index_of(a, plane, tile.first_row + row) * a.head_dim; };
  const QueryPanel<V> queries(a, tile, plane, space.query_panel);
  to_panel<V>(space.output_panel, [&](int64_t row) { return a.gradient + offset_of(row); }, tile.rows, a.head_dim);
  const int64_t keys = for_each_block(a, tile, plane, [&](const Block& block, int64_t index) {
    queries.score(block, block, space.weights + index * V);
    weight_gradients<V>(a, block, space.output_panel, space.slopes + index * V);
  });
  softmax_gradient<V>(space.weights, space.slopes, keys, 1 / __builtin_sqrtf(a.head_dim));

  copy_rows(space.query_rows, a, a.queries, tile, plane);
  copy_rows(space.output_rows, a, a.gradient, tile, plane);
  for (int64_t i = 0; i < a.head_dim * V; ++i) space.query_sums[i] = Floats{};
  Floats no_fade[V];
  UNROLL for (int v = 0; v < V; ++v) no_fade[v] = splat(1);
  for_each_block(a, tile, plane, [&](const Block& block, int64_t index) {
    const Floats* slopes = space.slopes + index * V;
    int64_t d = 0;
    for (; d + kColumns <= a.head_dim; d += kColumns) {
      mix<V, kColumns>(space.query_sums + d * V, slopes, no_fade, a.keys + d, block, block);
    }
    for (; d < a.head_dim; ++d) mix<V, 1>(space.query_sums + d * V, slopes, no_fade, a.keys + d, block, block);
    add_to_keys<V>(key_sums, a.head_dim, space.query_rows, tile.rows, slopes, block);
    add_to_keys<V>(value_sums, a.head_dim, space.output_rows, tile.rows, space.weights + index * V, block);
  });
  from_panel<V>(space.query_sums, [&](int64_t row) { return a.of_queries + offset_of(row); }, tile.rows, a.head_dim);
}

// Computes the three gradients. One task is a fixed share of one plane's tiles, and the shares are added in order,
// so the result does not depend on which thread took which.
bool attention_gradient(const AttentionGradient& a) {
  const int64_t context = a.page_size, stride = ceil_div(a.head_dim, kLanes), sums_size = context * stride;
  const int64_t shares = clamp(ceil_div(2 * thread_count(), a.kv_heads), 1, kMostShares);
  const int64_t spaces_size = thread_count() * GradientSpace::size(a);
  Floats* memory = static_cast<Floats*>(scratch((spaces_size + a.kv_heads * shares * 2 * sums_size) * sizeof(Floats)));
  if (!memory) return false;
  const auto sums_of = [&](int64_t plane, int64_t share) {  // the keys', and after them the values'
    return memory + spaces_size + (plane * shares + share) * 2 * sums_size;
  };

  parallel_for(a.kv_heads * shares, [&](int64_t task, int thread) {
    const int64_t plane = task / shares, share = task % shares;
    const GradientSpace space(a, memory + thread * GradientSpace::size(a));
    Floats* sums = sums_of(plane, share);
    __builtin_memset(sums, 0, 2 * sums_size * sizeof(Floats));
    for (int64_t index = share; index < a.live_tiles; index += shares) {
      const Tile tile(a, index);
      with_vectors_for(tile.rows, [&](auto vectors) {
        tile_gradient<decltype(vectors)::value>(a, tile, plane, space, sums, sums + sums_size);
      });
    }
  });
  parallel_for(a.kv_heads * 2, [&](int64_t task, int) {
    const int64_t plane = task / 2, is_values = task % 2;
    float* out = (is_values ? a.of_values : a.of_keys) + plane * context * a.head_dim;
    for (int64_t key = 0; key < context; ++key) {
      for (int64_t v = 0; v < stride; ++v) {
        const int64_t index = is_values * sums_size + key * stride + v;
        Floats total = {};
        for (int64_t share = 0; share < shares; ++share) total += sums_of(plane, share)[index];
        store(out + key * a.head_dim + v * kLanes, total, a.head_dim - v * kLanes);
      }
    }
  });
  return true;
}

}  // namespace
}  // namespace jblend
