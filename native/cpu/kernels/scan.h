// Running sums.
#pragma once

#include "cpu/kernels/reduce.h"

namespace ft::cpu::FT_ISA {

template <class T>
void accumulate_in(Context& context, const Cumsum& cumsum) {
  using Total = typename SumReducer<T>::Total;
  constexpr int64_t kBuffer = 2048, kStrip = 128;
  const int64_t width = lesser(cumsum.inner, kStrip), strips = ceil_div(cumsum.inner, width);
  const int64_t length = cumsum.length, height = kBuffer / width;
  FaultRecord faults;
  Team(context, cumsum.outer * strips, length * (width + 4)).for_each([&](int64_t item, int) {
    const int64_t outer = item / strips, column = item % strips * width;
    const int64_t columns = lesser(width, cumsum.inner - column);
    const Matrix x = slab_of(cumsum, outer).from(0, column);
    const Matrix out = Matrix{cumsum.out, cumsum.inner, 1}.from(outer * length, column);
    alignas(64) T buffer[kBuffer];
    const Tile<T> block{buffer, columns};
    Total totals[kStrip];
    fill(totals, columns, Total());
    bool fits = true;
    for (int64_t done = 0; done < length; done += height) {
      const int64_t rows = lesser(height, length - done);
      const int64_t first = cumsum.reverse ? length - done - rows : done;
      read_block(block, x.from(first, 0), rows, columns);
      for (int64_t step = 0; step < rows; ++step) {
        T* const row = block[cumsum.reverse ? rows - 1 - step : step];
        for (int64_t i = 0; i < columns; ++i) {
          row[i] = T(totals[i] += Total(row[i]));
          if constexpr (!kIsFloating<T>) fits &= scalar::fits_int32(totals[i]);
        }
      }
      write_block(out.from(first, 0), block, rows, columns);
    }
    if (!fits) faults.report(Fault::Overflow);
  });
  faults.raise();
}

inline void run(Context& context, const Cumsum& cumsum) {
  if (cumsum.inner == 0) return;
  is_floating(cumsum.x.dtype) ? accumulate_in<float>(context, cumsum)
                              : accumulate_in<int32_t>(context, cumsum);
}

}  // namespace ft::cpu::FT_ISA
