// Declares the kernels' arguments and the thread pool. pallas_kernels/__init__.py defines row, tile, plane and slot.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jblend {

enum class WeightType { kFloat32, kBfloat16, kFloat16, kInt8, kFloat8, kInt4 };

// What turns a quantized weight's codes into numbers; see pallas_kernels/quantized.py. Other weights have none.
struct Scales {
  const float* values;   // [outputs, groups]
  const uint8_t* zeros;  // as `values`, or null
  int64_t groups;        // in a row
  int64_t group;         // inputs in each
};

// The arguments of out = x @ weight.T.
// If `gated`, the weight has twice the rows, and out = silu(x @ gate.T) * (x @ up.T).
struct Product {
  const float* x;      // [rows, inputs]
  const void* weight;  // [outputs, inputs]
  float* out;          // [rows, outputs]
  WeightType type;
  int64_t rows, inputs, outputs;
  bool gated;
  Scales scales = {};
};

// The arguments of out = gradient @ weight, in product_gradient.h.
struct ProductGradient {
  const float* gradient;  // [rows, outputs]
  const void* weight;     // [outputs, inputs]
  float* out;             // [rows, inputs]
  WeightType type;
  int64_t rows, inputs, outputs;
  Scales scales = {};
};

// The arguments of `experts`, in experts.h. pallas_kernels/experts.py says how the weights lie.
struct Experts {
  const float* x;         // [rows, hidden]
  const int32_t* chosen;  // [rows, active]; -1 for no expert
  const float* shares;    // [rows, active]
  Product gate_up;        // only its weight, of [experts * 2 * intermediate, hidden]
  Product down;           // only its weight, of [experts * hidden, intermediate]
  float* out;             // [rows, hidden]
  int64_t rows, active, experts, hidden, intermediate;
};

// The arguments that all attention kernels take: query rows in tiles (see layout.py), and the paged keys.
struct PagedQueries {
  const float* queries;    // [picked, tokens, kv_heads, group, head_dim]; row = token * group + head
  const float* keys;       // [layers, kv_heads, pages, page_size, head_dim]
  const int32_t* layers;   // [picked]
  const int32_t* tables;   // [sequences, width]
  const int32_t* tiles;    // [live_tiles, 3]: the first row, the count of rows, the sequence
  const int32_t* visible;  // [rows, 3]: a row sees the positions in [0, sinks) and in [start, stop)
  int64_t picked, kv_heads, group, rows, head_dim, pool_layers, pages, page_size, sequences, width, live_tiles;
};

// The arguments of `attention`, in attention.h.
struct Attention : PagedQueries {
  const float* values;   // as `keys`; or null, to get each row's log-sum-exp
  const int8_t* hidden;  // [layers, pages, page_size], or null: the probe mask, nonzero at slots that no row sees
  float* out;            // as `queries`; or without values, [picked, kv_heads, rows]
};

// The arguments of `received`, in received.h.
struct Received : PagedQueries {
  const float* shifts;  // [picked, kv_heads, rows]
  bool peak;            // take the largest over rows and heads, not the sum
  float* out;           // [picked, sequences, width * page_size]
};

// The arguments of `attention_gradient`, in attention_gradient.h. It takes one layer of one sequence, whose whole
// context is one page, with every row in a tile.
struct AttentionGradient : PagedQueries {
  const float* values;    // as `keys`
  const float* gradient;  // of the output; as `queries`
  float *of_queries, *of_keys, *of_values;
};

// The kernels of one instruction set. Each returns false if it could not get its scratch memory.
struct Kernels {
  int tile_rows;
  bool (*product)(const Product&);
  bool (*attention)(const Attention&);
  bool (*received)(const Received&);
  bool (*product_gradient)(const ProductGradient&);
  bool (*attention_gradient)(const AttentionGradient&);
  bool (*experts)(const Experts&);
};

extern const Kernels portable, avx2, avx512;

// Returns how many threads share a parallel loop, the caller included.
int thread_count();

// Calls `body(context, task, thread)` for every task below `tasks`, and returns when all are done.
// A thread takes consecutive tasks for as long as it can, so a task may prefetch for the next.
void run_tasks(int64_t tasks, void (*body)(const void*, int64_t, int), const void* context);

// Returns memory aligned to a cache line, or null. It is valid until this thread asks again.
void* scratch(size_t bytes);

}  // namespace jblend
