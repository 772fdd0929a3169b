#pragma once

#include "cpu/kernels/attention_sequences.h"

namespace ft::cpu::FT_ISA {

inline void run(Context&, const ListKeys& p) {
  for (int64_t row = 0; row < p.rows(); ++row) {
    const Span visible = p.visible(row);
    const int32_t first_page = p.first_page(row);
    int32_t* const listed = p.table + row * p.count;
    int32_t length = 0;
    for (int32_t i = 0; i < p.count; ++i) {
      const int32_t key = p.indices[row * p.count + i];
      if (key >= p.keys) raise_fault(Fault::Index, key, p.keys);
      if (visible.contains(key)) listed[length++] = first_page + key * p.sets;
    }
    p.lengths[row] = length;
    while (length < p.count) listed[length++] = -1;
  }
}

}  // namespace ft::cpu::FT_ISA
