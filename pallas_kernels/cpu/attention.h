// Computes paged attention by true position, with an online softmax and split-K.
#pragma once

#include "decode.h"
#include "scores.h"

namespace jblend {
namespace {

constexpr int kLeastSplitKeys = 128;

// Advances the online softmax by one block: turns `scores` into weights in place, and updates the running maximum
// and sum. Sets `fade` to the factor that rescales the earlier blocks' accumulator.
template <int V>
INLINE void softmax_step(Floats* scores, int keys, const Partial& partial, Floats (&fade)[V]) {
  Floats peak[V], total[V];
  UNROLL for (int v = 0; v < V; ++v) peak[v] = partial.peak[v];
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int v = 0; v < V; ++v) peak[v] = larger(scores[key * V + v], peak[v]);
  }
  UNROLL for (int v = 0; v < V; ++v) total[v] = Floats{};
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int v = 0; v < V; ++v) total[v] += scores[key * V + v] = exp2(scores[key * V + v] - peak[v]);
  }
  UNROLL for (int v = 0; v < V; ++v) {
    fade[v] = exp2(partial.peak[v] - peak[v]);
    partial.peak[v] = peak[v];
    partial.total[v] = partial.total[v] * fade[v] + total[v];
  }
}

// Rescales C columns of the accumulator, `mixed`, and adds a block's weighted values to them.
// Meanwhile it prefetches the values of the `next` block.
template <int V, int C>
NOINLINE void mix(Floats* mixed, const Floats* weights, const Floats (&fade)[V], const float* values,
                  const Block& block, const Block& next) {
  Floats sums[C][V];
  UNROLL for (int i = 0; i < C * V; ++i) sums[i / V][i % V] = mixed[i] * fade[i % V];
  accumulate(sums, weights, block.count, [&](int c, int64_t key) {
    if (c == 0) prefetch(address(values + next.offsets[key]));
    return (values + block.offsets[key])[c];
  });
  UNROLL for (int i = 0; i < C * V; ++i) mixed[i] = sums[i / V][i % V];
}

// Runs the online softmax of one tile over the keys of `walk`, into `partial`. `memory` holds head_dim * V vectors.
template <int V>
void attend_to_keys(const Attention& a, const Tile& tile, int64_t plane, KeyWalk walk, Floats* memory,
                    Partial partial) {
  const QueryPanel<V> queries(a, tile, plane, memory);
  for (int v = 0; v < V; ++v) partial.peak[v] = splat(kNoPeak), partial.total[v] = Floats{};
  for (int64_t i = 0; i < a.head_dim * V; ++i) partial.mixed[i] = Floats{};
  Block blocks[2];
  walk.next(blocks[0]);
  for (int turn = 0; blocks[turn].count; turn ^= 1) {
    const Block &block = blocks[turn], &next = blocks[turn ^ 1];
    walk.next(blocks[turn ^ 1]);
    Floats weights[kBlockKeys * V], fade[V];
    queries.score(block, next, weights);
    softmax_step(weights, block.count, partial, fade);
    if (!a.values) continue;
    int64_t d = 0;
    for (; d + kColumns <= a.head_dim; d += kColumns) {
      mix<V, kColumns>(partial.mixed + d * V, weights, fade, a.values + d, block, next);
    }
    for (; d < a.head_dim; ++d) mix<V, 1>(partial.mixed + d * V, weights, fade, a.values + d, block, next);
  }
}

// Merges the partials of a tile's `splits`, which lie one after another in `memory`, and writes its output rows,
// or without values their log-sum-exp.
template <int V>
void finish_tile(const Attention& a, const Tile& tile, int64_t plane, Floats* memory, int64_t splits) {
  const Partial all(memory);
  for (int64_t split = 1; split < splits; ++split) {
    const Partial more(memory + split * Partial::size(a.head_dim));
    for (int v = 0; v < V; ++v) {
      const Floats peak = larger(all.peak[v], more.peak[v]);
      const Floats fade = exp2(all.peak[v] - peak), gain = exp2(more.peak[v] - peak);
      all.peak[v] = peak;
      all.total[v] = all.total[v] * fade + more.total[v] * gain;
      for (int64_t i = v; i < a.head_dim * V; i += V) all.mixed[i] = all.mixed[i] * fade + more.mixed[i] * gain;
    }
  }
  if (!a.values) {
    for (int row = 0; row < tile.rows; ++row) {
      const int v = row / kLanes, lane = row % kLanes;
      a.out[plane * a.rows + tile.first_row + row] = all.peak[v][lane] / kLog2E + __builtin_logf(all.total[v][lane]);
    }
    return;
  }
  for (int v = 0; v < V; ++v) {
    const Floats share = 1 / larger(splat(1e-30f), all.total[v]);
    for (int64_t i = v; i < a.head_dim * V; i += V) all.mixed[i] *= share;
  }
  const auto row_at = [&](int64_t row) { return a.out + index_of(a, plane, tile.first_row + row) * a.head_dim; };
  from_panel<V>(all.mixed, row_at, tile.rows, a.head_dim);
}

// Zeroes the output of the rows that are in no tile. Those are padding, which comes last.
void zero_the_padding(const Attention& a) {
  const int64_t real = a.live_tiles ? Tile(a, a.live_tiles - 1).first_row + Tile(a, a.live_tiles - 1).rows : 0;
  const int64_t arrays = a.values ? a.picked : a.picked * a.kv_heads;
  const int64_t width = a.values ? a.kv_heads * a.head_dim : 1;
  for (int64_t array = 0; array < arrays; ++array) {
    __builtin_memset(a.out + (array * a.rows + real) * width, 0, (a.rows - real) * width * sizeof(float));
  }
}

// Computes attention for all tiles. One task is one tile in one plane. Where those are too few for the threads, as
// in decoding, several tasks share a tile's keys (split-K).
bool attention(const Attention& a) {
  zero_the_padding(a);
  const int64_t units = a.picked * a.kv_heads * a.live_tiles;
  if (units == 0) return true;
  int64_t longest = 0;
  for (int64_t index = 0; index < a.live_tiles; ++index) longest = most(longest, Tile(a, index).any.stop);
  const int64_t splits = clamp(longest / kLeastSplitKeys, 1, ceil_div(kTasksPerThread * thread_count(), units));
  const int64_t size = Partial::size(a.head_dim);
  const int64_t partials = splits > 1 ? units * splits : thread_count();
  Floats* memory = static_cast<Floats*>(scratch((thread_count() + partials) * size * sizeof(Floats)));
  if (!memory) return false;
  Floats* kept = memory + thread_count() * size;

  parallel_for(units * splits, [&](int64_t task, int thread) {
    const int64_t unit = task / splits, split = task % splits, plane = unit / a.live_tiles;
    const Tile tile(a, a.live_tiles - 1 - unit % a.live_tiles);  // later tiles have more keys, so they go first
    const auto boundary = [&](int64_t split) {
      return split ? tile.any.start + int64_t(tile.any.stop - tile.any.start) * split / splits : 0;
    };
    const KeyWalk walk(a, tile, plane, a.hidden, boundary(split), boundary(split + 1));
    Floats* partial = kept + (splits > 1 ? task : thread) * size;
    with_vectors_for(tile.rows, [&](auto vectors) {
      constexpr int V = decltype(vectors)::value;
      if (tile.rows <= kFewRows && a.values && a.head_dim % kDecodeColumns == 0) {
        decode(a, tile, plane, walk, memory + thread * size, Partial(partial));
      } else {
        attend_to_keys<V>(a, tile, plane, walk, memory + thread * size, Partial(partial));
      }
      if (splits == 1) finish_tile<V>(a, tile, plane, partial, 1);
    });
  });
  if (splits == 1) return true;
  parallel_for(units, [&](int64_t unit, int) {
    const Tile tile(a, a.live_tiles - 1 - unit % a.live_tiles);
    with_vectors_for(tile.rows, [&](auto vectors) {
      finish_tile<decltype(vectors)::value>(a, tile, unit / a.live_tiles, kept + unit * splits * size, splits);
    });
  });
  return true;
}

}  // namespace
}  // namespace jblend
