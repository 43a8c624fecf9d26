// Computes attention for a few rows, such as one token's query heads, by dot products along the head.
#pragma once

#include "scores.h"

namespace jblend {
namespace {

constexpr int kDecodeColumns = 4 * kLanes;  // the head's size must be a multiple of this

// Fetches the next block's keys and values a little at a time. All at once, they would stall the arithmetic.
class Prefetcher {
 public:
  // `step` is called twice for each row and key.
  Prefetcher(const Attention& a, const Block& next, int64_t rows) : a_(a), next_(next), period_(rows) {}

  INLINE void step() {
    if (--wait_ > 0 || done_ == 2 * next_.count) return;
    prefetch_head((done_ % 2 ? a_.values : a_.keys) + next_.offsets[done_ / 2], a_.head_dim);
    ++done_;
    wait_ = period_;
  }

 private:
  const Attention& a_;
  const Block& next_;
  const int period_;
  int wait_ = 0, done_ = 0;
};

// Computes one row's scores against a block, with the keys across the lanes.
INLINE void score_row(const Attention& a, const float* query, const Block& block, Prefetcher& ahead, Floats* scores) {
  for (int first = 0; first < kBlockKeys; first += kLanes) {
    Floats sums[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* key = a.keys + block.offsets[first + lane];
      ahead.step();
      Floats sum = {};
      for (int64_t d = 0; d < a.head_dim; d += kDecodeColumns) {
        UNROLL for (int i = 0; i < kDecodeColumns; i += kLanes) sum += load(query + d + i) * load(key + d + i);
      }
      sums[lane] = sum;
    }
    scores[first / kLanes] = sums_of_lanes(sums) * score_scale(a);
  }
}

// Rescales one row's accumulator, `mixed`, by `fade`, and adds the block's weighted values.
INLINE void mix_row(const Attention& a, const float* weights, float fade, const Block& block, Prefetcher& ahead,
                    float* mixed) {
  for (int64_t d = 0; d < a.head_dim; d += kDecodeColumns) {
    Floats sums[4];
    UNROLL for (int i = 0; i < 4; ++i) sums[i] = load(mixed + d + i * kLanes) * fade;
    for (int key = 0; key < block.count; ++key) {
      const float* value = a.values + block.offsets[key] + d;
      if (d == 0) ahead.step();
      UNROLL for (int i = 0; i < 4; ++i) sums[i] += weights[key] * load(value + i * kLanes);
    }
    UNROLL for (int i = 0; i < 4; ++i) store(mixed + d + i * kLanes, sums[i]);
  }
}

// Does the work of `attend_to_keys` one row at a time, and fills `partial` as a panel of one vector.
// `memory` holds head_dim vectors.
void decode(const Attention& a, const Tile& tile, int64_t plane, KeyWalk walk, Floats* memory, Partial partial) {
  float* mixed = reinterpret_cast<float*>(memory);  // [rows, head_dim]
  __builtin_memset(mixed, 0, tile.rows * a.head_dim * sizeof(float));
  Floats &peaks = *partial.peak = splat(kNoPeak), &totals = *partial.total = Floats{};
  Block blocks[2];
  walk.next(blocks[0]);
  for (int turn = 0; blocks[turn].count; turn ^= 1) {
    const Block& block = blocks[turn];
    walk.next(blocks[turn ^ 1]);
    Prefetcher ahead(a, blocks[turn ^ 1], tile.rows);
    for (int row = 0; row < tile.rows; ++row) {
      Floats scores[kBlockKeys / kLanes];
      float* by_key = reinterpret_cast<float*>(scores);
      score_row(a, query_of(a, tile, plane, row), block, ahead, scores);
      const auto [sinks, start, stop] = tile.visible[row];
      for (int key = needs_mask(tile, block) ? 0 : block.count; key < kBlockKeys; ++key) {
        const int32_t at = key < block.count ? block.positions[key] : stop;
        if (at >= sinks && (at < start || at >= stop)) by_key[key] = kMasked;
      }
      Floats highest = splat(peaks[row]), total = {};
      for (const Floats& some : scores) highest = larger(some, highest);
      const float peak = largest_lane(highest), fade = exp2(splat(peaks[row] - peak))[0];
      for (Floats& some : scores) total += some = exp2(some - peak);
      peaks[row] = peak;
      totals[row] = totals[row] * fade + sum_of_lanes(total);
      mix_row(a, by_key, fade, block, ahead, mixed + row * a.head_dim);
    }
  }
  to_panel<1>(partial.mixed, [&](int64_t row) { return mixed + row * a.head_dim; }, tile.rows, a.head_dim);
}

}  // namespace
}  // namespace jblend
