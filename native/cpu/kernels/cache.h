// Appending new keys or values to a decoder's cache.
#pragma once

#include "cpu/kernels/attention_sequences.h"

namespace ft::cpu::FT_ISA {

inline void check_positions(const CacheAppend& append) {
  for (int32_t entry = 0; entry < append.batch; ++entry) {
    const int32_t begin = append.lengths[entry];
    const int32_t end = int32_t(lesser<int64_t>(int64_t(begin) + append.count, INT32_MAX));
    if (begin < 0 || end > append.capacity) {
      raise_fault(Fault::Length, begin < 0 ? begin : end, append.capacity);
    }
    if (append.pages.table) check_pages(append.pages, entry, {begin, end});
  }
}

// Copies the bits, so that nothing is rounded and a NaN stays the NaN that it was.
inline void copy_row(const Matrix& to, const Matrix& from, int32_t dims) {
  const size_t bytes = size_of(to.origin.dtype);
  const int32_t run = to.column_stride == 1 && from.column_stride == 1 ? dims : 1;
  for (int32_t dim = 0; dim < dims; dim += run) {
    __builtin_memmove(to.from(0, dim).origin.data, from.from(0, dim).origin.data, run * bytes);
  }
}

// A thread takes a whole head: where two sequences name one slot, the later one then always wins.
inline void run(Context& context, const CacheAppend& append) {
  if (append.count == 0) return;
  check_positions(append);
  const Pages& pages = append.pages;
  const int64_t cycles = int64_t(append.batch) * append.count * (append.dims / 4 + 20);
  Team(context, append.heads, cycles).for_each([&](int64_t head, int) {
    for (int32_t entry = 0; entry < append.batch; ++entry) {
      for (int32_t row = 0; row < append.count; ++row) {
        const int32_t position = append.lengths[entry] + row;
        const int32_t page = pages.table ? page_of(pages, entry, position) : entry;
        const int32_t slot = pages.table ? position % pages.size : position;
        copy_row(rows_of(append.cache, append.dtype, page, slot, head),
                 rows_of(append.fresh, append.dtype, entry, row, head), append.dims);
      }
    }
  });
}

}  // namespace ft::cpu::FT_ISA
