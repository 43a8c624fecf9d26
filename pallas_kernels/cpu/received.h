// Computes the attention that each key receives, which is the second pass of importance.
#pragma once

#include "scores.h"

namespace jblend {
namespace {

constexpr int kTaskKeys = 256;

// Adds one tile's exp(score - shift) to the `totals` of the kTaskKeys keys from `begin`, or with `r.peak` keeps the
// largest. A total is a vector with the rows across its lanes, which are summed only at the end.
template <int V>
void receive(const Received& r, const Tile& tile, int64_t plane, int64_t begin, Floats* memory, Floats* totals) {
  const QueryPanel<V> queries(r, tile, plane, memory);
  Floats shift[V] = {};
  for (int row = 0; row < V * kLanes; ++row) {
    const bool real = row < tile.rows;
    shift[row / kLanes][row % kLanes] = real ? r.shifts[plane * r.rows + tile.first_row + row] * kLog2E : -kMasked;
  }
  KeyWalk walk(r, tile, plane, nullptr, begin, begin + kTaskKeys);
  Block blocks[2];
  walk.next(blocks[0]);
  for (int turn = 0; blocks[turn].count; turn ^= 1) {
    const Block& block = blocks[turn];
    walk.next(blocks[turn ^ 1]);
    Floats scores[kBlockKeys * V];
    queries.score(block, blocks[turn ^ 1], scores);
    for (int key = 0; key < block.count; ++key) {
      Floats& total = totals[block.positions[key] - begin];
      UNROLL for (int v = 0; v < V; ++v) {
        const Floats share = exp2(scores[key * V + v] - shift[v]);
        total = r.peak ? larger(total, share) : total + share;
      }
    }
  }
}

// Fills `r.out`. One task owns some keys of one sequence in one layer, so no two add to the same number.
bool received(const Received& r) {
  const int64_t context = r.width * r.page_size;
  __builtin_memset(r.out, 0, r.picked * r.sequences * context * sizeof(float));
  int64_t longest = 0, sequences = 0;
  for (int64_t index = 0; index < r.live_tiles; ++index) {
    longest = clamp(Tile(r, index).any.stop, longest, context);
    sequences = most(sequences, Tile(r, index).sequence + 1);
  }
  const int64_t size = r.head_dim * kVectors, parts = ceil_div(longest, kTaskKeys);
  Floats* memory = static_cast<Floats*>(scratch(thread_count() * size * sizeof(Floats)));
  if (!memory) return false;

  parallel_for(r.picked * sequences * parts, [&](int64_t task, int thread) {
    const int64_t pick = task / parts / sequences, sequence = task / parts % sequences;
    const int64_t begin = task % parts * kTaskKeys;
    Floats totals[kTaskKeys] = {};
    for (int64_t plane = pick * r.kv_heads; plane < (pick + 1) * r.kv_heads; ++plane) {
      for (int64_t index = 0; index < r.live_tiles; ++index) {
        const Tile tile(r, index);
        if (tile.sequence != sequence || tile.any.stop <= begin) continue;
        with_vectors_for(tile.rows, [&](auto vectors) {
          receive<decltype(vectors)::value>(r, tile, plane, begin, memory + thread * size, totals);
        });
      }
    }
    float* out = r.out + (pick * r.sequences + sequence) * context + begin;
    for (int key = 0; key < least(kTaskKeys, context - begin); ++key) {
      out[key] = r.peak ? largest_lane(totals[key]) : sum_of_lanes(totals[key]);
    }
  });
  return true;
}

}  // namespace
}  // namespace jblend
