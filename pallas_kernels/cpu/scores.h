// Walk a tile's page table, and score its rows against a block of keys. Attention and importance both start here.
#pragma once

#include "simd.h"

namespace jblend {
namespace {

constexpr int kBlockKeys = 128;
constexpr float kMasked = -__builtin_inff();
constexpr float kNoPeak = -1e30f;  // finite, so that a row which has seen nothing yet gets zeros and no NaN

// A row sees the positions in [0, sinks) and in [start, stop). visibility.py works these out.
struct Visible {
  int32_t sinks, start, stop;
};

// Up to kTileRows rows of one sequence, at ascending positions.
struct Tile {
  Tile(const PagedQueries& q, int64_t index)
      : first_row(q.tiles[3 * index]), rows(q.tiles[3 * index + 1]), sequence(q.tiles[3 * index + 2]),
        visible(reinterpret_cast<const Visible*>(q.visible) + first_row) {
    any = {visible[rows - 1].sinks, visible[0].start, visible[rows - 1].stop};
    all = {visible[0].sinks, visible[rows - 1].start, visible[0].stop};
  }

  int64_t first_row, rows, sequence;
  const Visible* visible;
  Visible any, all;  // what some row sees, and what every row sees
};

// A block of keys at ascending positions, wherever their pages lie.
struct Block {
  int count;
  int32_t positions[kBlockKeys];
  int64_t offsets[kBlockKeys];  // in the pool's keys, and in its values
};

// Walks the page table, and lists the keys in [begin, end) that some row of a tile sees and that are not in the
// probe mask, `hidden`. Page ids are clamped, as XLA clamps them.
class KeyWalk {
 public:
  KeyWalk(const PagedQueries& q, const Tile& tile, int64_t plane, const int8_t* hidden, int64_t begin, int64_t end)
      : q_(q), any_(tile.any), table_(q.tables + tile.sequence * q.width), at_(begin),
        end_(least(least(end, tile.any.stop), q.width * q.page_size)) {
    const int64_t layer = clamp(q.layers[plane / q.kv_heads], 0, q.pool_layers - 1);
    first_slot_ = (layer * q.kv_heads + plane % q.kv_heads) * q.pages * q.page_size;
    hidden_ = hidden ? hidden + layer * q.pages * q.page_size : nullptr;
  }

  // Fills `block` with the next keys. It is empty once the walk has ended.
  void next(Block& block) {
    int count = 0;
    while (count < kBlockKeys) {
      if (at_ >= any_.sinks) at_ = most(at_, any_.start);
      if (at_ >= end_) break;
      const int64_t column = uint32_t(at_) / uint32_t(q_.page_size);
      const int64_t stop = least(least((column + 1) * q_.page_size, end_), at_ + kBlockKeys - count);
      const int64_t to_slot = (clamp(table_[column], 0, q_.pages - 1) - column) * q_.page_size;
      for (int64_t at = at_; at < stop; ++at) {
        block.positions[count] = at;
        block.offsets[count] = (first_slot_ + to_slot + at) * q_.head_dim;
        count += !(hidden_ && hidden_[to_slot + at]);
      }
      at_ = stop;
    }
    block.count = count;
    // Loops take whole groups of keys, and ignore what they get for these.
    for (int i = count; i < kBlockKeys; ++i) block.offsets[i] = first_slot_ * q_.head_dim;
  }

 private:
  const PagedQueries& q_;
  const Visible any_;
  const int32_t* table_;
  const int8_t* hidden_;
  int64_t first_slot_, at_, end_;
};

// The online softmax of a tile over some of its keys: FlashAttention's m, l and O, with O not yet divided by l.
// It lives in `size(head_dim)` vectors.
struct Partial {
  static int64_t size(int64_t head_dim) { return (2 + head_dim) * kVectors; }
  explicit Partial(Floats* memory) : peak(memory), total(memory + kVectors), mixed(memory + 2 * kVectors) {}

  Floats* peak;   // each row's highest score
  Floats* total;  // the sum of exp2(score - peak)
  Floats* mixed;  // a panel: the sum of those weights times the values
};

// Returns whether some row of the tile may not see some key of the block.
INLINE bool needs_mask(const Tile& tile, const Block& block) {
  return block.positions[0] < tile.all.start || block.positions[block.count - 1] >= tile.all.stop;
}

// Returns the softmax scale, times log2(e), since scores are in base 2.
INLINE float score_scale(const PagedQueries& q) { return kLog2E / __builtin_sqrtf(q.head_dim); }

// Returns the index of a plane's row in an array of [picked, tokens, kv_heads, group].
INLINE int64_t index_of(const PagedQueries& q, int64_t plane, uint32_t row) {
  const uint32_t group = q.group;
  return (plane / q.kv_heads * q.rows + row / group * group) * q.kv_heads + plane % q.kv_heads * group + row % group;
}

// Returns the query vector of one of the tile's rows.
INLINE const float* query_of(const PagedQueries& q, const Tile& tile, int64_t plane, int64_t row) {
  return q.queries + index_of(q, plane, tile.first_row + row) * q.head_dim;
}

// Starts to fetch one key or value into the cache.
INLINE void prefetch_head(const float* head, int64_t head_dim) {
  for (int64_t i = 0; i < head_dim; i += 16) prefetch(address(head + i));
}

// A tile's queries for one KV head, with the rows across the lanes.
template <int V>
class QueryPanel {
 public:
  // Scales and transposes the queries into `memory`, which holds head_dim * V vectors.
  QueryPanel(const PagedQueries& q, const Tile& tile, int64_t plane, Floats* memory)
      : q_(q), tile_(tile), panel_(memory) {
    const auto row_at = [&](int64_t row) { return query_of(q, tile, plane, row); };
    to_panel<V>(memory, row_at, tile.rows, q.head_dim, score_scale(q));
    for (int row = 0; row < V * kLanes; ++row) {
      const Visible visible = row < tile.rows ? tile.visible[row] : Visible{};
      sinks_[row / kLanes][row % kLanes] = visible.sinks;
      start_[row / kLanes][row % kLanes] = visible.start;
      stop_[row / kLanes][row % kLanes] = visible.stop;
    }
  }

  // Fills `scores`, a panel with a column for each key. It is kMasked where the row does not see the key.
  // Meanwhile it fetches the keys of the `next` block.
  NOINLINE void score(const Block& block, const Block& next, Floats* scores) const {
    for (int first = 0; first < block.count; first += kColumns) {
      const float* keys[kColumns];
      UNROLL for (int c = 0; c < kColumns; ++c) keys[c] = q_.keys + block.offsets[first + c];
      for (int c = 0; c < kColumns; ++c) prefetch_head(q_.keys + next.offsets[first + c], q_.head_dim);
      Floats sums[kColumns][V];
      UNROLL for (int i = 0; i < kColumns * V; ++i) sums[i / V][i % V] = Floats{};
      accumulate(sums, panel_, q_.head_dim, [&](int c, int64_t i) { return keys[c][i]; });
      UNROLL for (int i = 0; i < kColumns * V; ++i) scores[first * V + i] = sums[i / V][i % V];
    }
    if (!needs_mask(tile_, block)) return;
    for (int key = 0; key < block.count; ++key) {
      const int32_t at = block.positions[key];
      UNROLL for (int v = 0; v < V; ++v) {
        Floats& score = scores[key * V + v];
        const Floats in_window = at >= start_[v] ? (at < stop_[v] ? score : splat(kMasked)) : splat(kMasked);
        score = at < sinks_[v] ? score : in_window;
      }
    }
  }

 private:
  const PagedQueries& q_;
  const Tile& tile_;
  const Floats* panel_;
  Ints sinks_[V], start_[V], stop_[V];
};

}  // namespace
}  // namespace jblend
