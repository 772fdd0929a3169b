// Reading and summing rows of a table by index.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

inline void check_indices(const Lookup& lookup) {
  for (int level = 0; level < lookup.depth; ++level) {
    for (int64_t row = 0; row < lookup.count; ++row) {
      const int32_t index = lookup.indices[level][row];
      if (index < 0 || index >= lookup.sizes[level]) {
        raise_fault(Fault::Index, index, lookup.sizes[level]);
      }
    }
  }
}

inline int64_t table_row_of(const Lookup& lookup, int64_t row) {
  int64_t flat = 0;
  for (int level = 0; level < lookup.depth; ++level) {
    flat = flat * lookup.sizes[level] + lookup.indices[level][row];
  }
  return flat;
}

inline void run(Context& context, const Gather& gather) {
  check_indices(gather);
  const int64_t width = gather.width, bytes = width * size_of(gather.table.dtype);
  if (width == 0) return;
  Team(context, gather.count, bytes / 8 + 20).for_each([&](int64_t row, int) {
    __builtin_memcpy(advance(gather.rows, row * width).data,
                     advance(gather.table, table_row_of(gather, row) * width).data, bytes);
  });
}

// The rows that share a table row are chained in order, so that one thread can add them all.
inline void run(Context& context, const ScatterSum& scatter) {
  constexpr int64_t kEnd = -1, kPiece = 512;
  check_indices(scatter);
  const int64_t width = scatter.width, table_rows = scatter.table_rows();
  if (width == 0 || table_rows == 0) return;
  const Scratch<int64_t> links(context, table_rows + scatter.count);
  int64_t *const first = links.get(), *const next = first + table_rows;
  fill(first, table_rows, kEnd);
  for (int64_t row = scatter.count - 1; row >= 0; --row) {
    int64_t& head = first[table_row_of(scatter, row)];
    next[row] = head;
    head = row;
  }

  const int64_t cycles = (scatter.count / table_rows + 1) * (width / 2 + 20);
  Team(context, table_rows, cycles).for_each([&](int64_t table_row, int) {
    if (scatter.adds && first[table_row] == kEnd) return;
    for (int64_t begin = 0; begin < width; begin += kPiece) {
      const int64_t count = lesser(kPiece, width - begin), at = table_row * width + begin;
      alignas(64) float buffer[kPiece];
      alignas(64) double totals[kPiece];
      fill(totals, count, 0.0);
      for (int64_t row = first[table_row]; row != kEnd; row = next[row]) {
        const float* const x = stage(scatter.rows, row * width + begin, count, buffer);
        for (int64_t i = 0; i < count; ++i) totals[i] += x[i];
      }
      float* const out = destination(scatter.table, at, buffer);
      for (int64_t i = 0; i < count; ++i)
        out[i] = scatter.adds ? out[i] + float(totals[i]) : float(totals[i]);
      commit(scatter.table, at, count, out);
    }
  });
}

}  // namespace ft::cpu::FT_ISA
