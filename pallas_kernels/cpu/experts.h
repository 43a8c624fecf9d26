// Runs a mixture-of-experts MLP: groups the rows by expert, and multiplies each group with product.h's routines.
//
// All experts share each parallel loop, so one row over a few small experts fills the threads as a long prefill does.
// A pair is one row with one of the experts that it chose.
#pragma once

#include "product.h"

namespace jblend {
namespace {

constexpr int64_t kMostRoutedRows = 1024;  // grouped at a time, which bounds the scratch memory

// Some pairs of one expert, which one task multiplies together.
// More than kFewRows lie in panels, and fewer in plain rows. Either way they take `rows` rounded up to whole vectors.
struct Group {
  int64_t expert, rows;
  int64_t slot;  // the first of its rows in the buffers of `Grouped`
};

// The pairs in order of expert, and the buffers that they pass through. It all lies in scratch memory.
struct Grouped {
  Workspace* spaces;      // [threads]
  float* inputs;          // [slots, hidden]; once they are used, the experts' outputs, in plain rows
  float* activations;     // [slots, intermediate]
  int64_t* row_of_slot;   // [slots]
  int64_t* slot_of_pair;  // [rows, active]; -1 for a pair with no expert
  int64_t* next_slot;     // [experts]
  Group* groups;
  int64_t group_count;
};

INLINE int64_t whole_vectors(int64_t count) { return ceil_div(count, kLanes) * kLanes; }

// Lays out the buffers in scratch memory. Returns false if there is none.
bool allocate(const Experts& e, Grouped& g) {
  const int64_t pairs = e.rows * e.active, busy_experts = least(e.experts, pairs);
  const int64_t slots = whole_vectors(pairs) + busy_experts * kLanes;
  const int64_t most_groups = pairs / kTileRows + busy_experts;
  const size_t bytes = thread_count() * sizeof(Workspace) + slots * (e.hidden + e.intermediate) * sizeof(float) +
                       (slots + pairs + e.experts) * sizeof(int64_t) + most_groups * sizeof(Group);
  g.spaces = static_cast<Workspace*>(scratch(bytes));
  if (!g.spaces) return false;
  g.inputs = reinterpret_cast<float*>(g.spaces + thread_count());
  g.activations = g.inputs + slots * e.hidden;
  g.row_of_slot = reinterpret_cast<int64_t*>(g.activations + slots * e.intermediate);
  g.slot_of_pair = g.row_of_slot + slots;
  g.next_slot = g.slot_of_pair + pairs;
  g.groups = reinterpret_cast<Group*>(g.next_slot + e.experts);
  return true;
}

// Sorts the pairs by expert, and cuts each expert's into groups whose panels fit in L2.
void group_by_expert(const Experts& e, Grouped& g) {
  const int64_t pairs = e.rows * e.active;
  const auto has_expert = [&](int64_t pair) { return e.chosen[pair] >= 0 && e.chosen[pair] < e.experts; };
  int64_t* counts = g.next_slot;
  for (int64_t expert = 0; expert < e.experts; ++expert) counts[expert] = 0;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    if (has_expert(pair)) ++counts[e.chosen[pair]];
  }

  const int64_t panel_bytes = most(e.hidden, e.intermediate) * kVectors * sizeof(Floats);
  const int64_t most_panels = clamp(kPanelBytes / panel_bytes, 1, kMostPanels);
  g.group_count = 0;
  for (int64_t expert = 0, slot = 0; expert < e.experts; ++expert) {
    const int64_t rows = counts[expert], panels = ceil_div(rows, kTileRows), groups = ceil_div(panels, most_panels);
    for (int64_t i = 0; i < groups; ++i) {
      const int64_t first = panels * i / groups * kTileRows, stop = least(panels * (i + 1) / groups * kTileRows, rows);
      g.groups[g.group_count++] = {expert, stop - first, slot + first};
    }
    g.next_slot[expert] = slot;
    slot += whole_vectors(rows);
  }

  for (int64_t pair = 0; pair < pairs; ++pair) {
    g.slot_of_pair[pair] = has_expert(pair) ? g.next_slot[e.chosen[pair]]++ : -1;
    if (has_expert(pair)) g.row_of_slot[g.slot_of_pair[pair]] = pair / e.active;
  }
}

// Calls `body(first row, vectors)` for each panel of a group, with its vectors as a compile-time constant.
template <class Body>
INLINE void for_each_panel(const Group& group, const Body& body) {
  for (int64_t row = 0; row < group.rows; row += kTileRows) {
    with_vectors_for(group.rows - row, [&](auto vectors) { body(row, vectors); });
  }
}

// Copies a group's rows of x into its inputs.
void gather(const Experts& e, const Grouped& g, const Group& group) {
  float* inputs = g.inputs + group.slot * e.hidden;
  const auto x_at = [&](int64_t row) { return e.x + g.row_of_slot[group.slot + row] * e.hidden; };
  if (group.rows <= kFewRows) {
    for (int64_t row = 0; row < group.rows; ++row) {
      __builtin_memcpy(inputs + row * e.hidden, x_at(row), e.hidden * sizeof(float));
    }
    return;
  }
  for_each_panel(group, [&](int64_t row, auto vectors) {
    Floats* panel = reinterpret_cast<Floats*>(inputs + row * e.hidden);
    to_panel<decltype(vectors)::value>(panel, [&](int64_t i) { return x_at(row + i); }, group.rows - row, e.hidden);
  });
}

// Returns the product of a group's rows `x` with `outputs` rows of a weight, from its row `first`.
template <class T>
Product product_of_group(const Product& weight, int64_t first, int64_t outputs, const Group& group, const float* x,
                         float* out) {
  Product p = from_row<T>(weight, first);
  p.x = x;
  p.out = out;
  p.rows = group.rows;
  p.outputs = outputs;
  return p;
}

// Computes the outputs [output, stop) of a product of a few plain rows.
template <class T>
void dot_products_in(const Product& p, int64_t output, int64_t stop) {
  for (; output + 4 <= stop; output += 4) dot_products_of_all_rows<4, T>(p, output);
  for (; output < stop; ++output) dot_products_of_all_rows<1, T>(p, output);
}

// Computes a task's part of a group's activations, silu(gate) * up.
// Results in panels are already in the form that the down projection reads, so they are not transposed.
template <class T>
void activate(const Experts& e, const Grouped& g, const Group& group, const Task& task, Workspace& space) {
  const float* inputs = g.inputs + group.slot * e.hidden;
  float* activations = g.activations + group.slot * e.intermediate;
  float gates[kFewRows * kMostOutputs], ups[kFewRows * kMostOutputs];
  const int64_t first = group.expert * 2 * e.intermediate + task.output;
  const Product gate = product_of_group<T>(e.gate_up, first, task.outputs, group, inputs, gates);
  const Product up = product_of_group<T>(e.gate_up, first + e.intermediate, task.outputs, group, inputs, ups);
  if (group.rows <= kFewRows) {
    dot_products_in<T>(gate, 0, task.outputs);
    dot_products_in<T>(up, 0, task.outputs);
    for (int64_t row = 0; row < group.rows; ++row) {
      for (int64_t i = 0; i < task.outputs; i += kLanes) {
        const int64_t at = row * task.outputs + i, left = task.outputs - i;
        const Floats activated = gated(load(gates + at, left), load(ups + at, left));
        store(activations + row * e.intermediate + task.output + i, activated, left);
      }
    }
    return;
  }
  multiply<T>(gate, reinterpret_cast<const Floats*>(inputs), task, 0, space.widened, space.results);
  multiply<T>(up, reinterpret_cast<const Floats*>(inputs), task, 0, space.widened, space.ups);
  for_each_panel(group, [&](int64_t row, auto vectors) {
    constexpr int V = decltype(vectors)::value;
    Floats* panel = reinterpret_cast<Floats*>(activations + row * e.intermediate) + task.output * V;
    for (int64_t i = 0; i < task.outputs * V; ++i) {
      panel[i] = gated(space.results[row / kTileRows][i], space.ups[row / kTileRows][i]);
    }
  });
}

// Computes a task's part of a group's down projection, over the group's inputs.
template <class T>
void project_down(const Experts& e, const Grouped& g, const Group& group, const Task& task, Workspace& space) {
  const float* activations = g.activations + group.slot * e.intermediate;
  float* outputs = g.inputs + group.slot * e.hidden;
  const Product p = product_of_group<T>(e.down, group.expert * e.hidden, e.hidden, group, activations, outputs);
  if (group.rows <= kFewRows) return dot_products_in<T>(p, task.output, task.output + task.outputs);
  run<T>(p, reinterpret_cast<const Floats*>(activations), task, space);
}

// Writes one row's weighted sum of its experts' outputs.
void combine(const Experts& e, const Grouped& g, int64_t row) {
  for (int64_t i = 0; i < e.hidden; i += kLanes) {
    Floats sum = {};
    for (int64_t pair = row * e.active; pair < (row + 1) * e.active; ++pair) {
      const int64_t slot = g.slot_of_pair[pair];
      if (slot >= 0) sum += e.shares[pair] * load(g.inputs + slot * e.hidden + i, e.hidden - i);
    }
    store(e.out + row * e.hidden + i, sum, e.hidden - i);
  }
}

// Calls `body(group, task, workspace)` in parallel, for every group and all of `width` outputs.
template <class Body>
void for_each_part(const Grouped& g, int64_t width, const Body& body) {
  int64_t size = kMostOutputs;
  while (size > 16 && g.group_count * width / size < 2 * kTasksPerThread * thread_count()) size /= 2;
  const int64_t parts = ceil_div(width, size);
  parallel_for(g.group_count * parts, [&](int64_t index, int thread) {
    const Group& group = g.groups[index / parts];
    const int64_t output = index % parts * size;
    body(group, Task{0, ceil_div(group.rows, kTileRows), output, least(size, width - output)}, g.spaces[thread]);
  });
}

// Computes the MLP for at most kMostRoutedRows rows.
bool experts_of_slice(const Experts& e) {
  Grouped g;
  if (!allocate(e, g)) return false;
  group_by_expert(e, g);
  parallel_for(g.group_count, [&](int64_t group, int) { gather(e, g, g.groups[group]); });
  for_each_part(g, e.intermediate, [&](const Group& group, const Task& task, Workspace& space) {
    with_weight_type(e.gate_up.type, [&](auto tag) { activate<decltype(tag)>(e, g, group, task, space); });
  });
  for_each_part(g, e.hidden, [&](const Group& group, const Task& task, Workspace& space) {
    with_weight_type(e.down.type, [&](auto tag) { project_down<decltype(tag)>(e, g, group, task, space); });
  });
  parallel_for(e.rows, [&](int64_t row, int) { combine(e, g, row); });
  return true;
}

// Computes the MLP that `all` describes.
bool experts(const Experts& all) {
  const int64_t slices = ceil_div(all.rows, kMostRoutedRows);
  for (int64_t slice = 0; slice < slices; ++slice) {
    const int64_t first = all.rows * slice / slices;
    Experts e = all;
    e.rows = all.rows * (slice + 1) / slices - first;
    e.x += first * e.hidden;
    e.out += first * e.hidden;
    e.chosen += first * e.active;
    e.shares += first * e.active;
    if (!experts_of_slice(e)) return false;
  }
  return true;
}

}  // namespace
}  // namespace jblend
