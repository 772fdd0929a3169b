// The kernels that walk each line in order: running sums, and the k largest.
#pragma once

#include <algorithm>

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

// A type of this namespace, so that the sorting code made for it is this instruction set's own.
struct Candidate {
  int64_t merit;

  bool operator<(const Candidate& other) const { return merit > other.merit; }
};

template <class T>
void select_in(Context& context, const TopK& top) {
  using Ranking = ArgMaxReducer<T>;
  const int64_t length = top.length;
  const Team team(context, top.outer * top.inner, 4 * length + 64 * top.k);
  const Scratch<T> lines(context, length, team.size());
  const Scratch<Candidate> fields(context, length, team.size());
  team.for_each([&](int64_t item, int member) {
    const int64_t outer = item / top.inner, inner = item % top.inner;
    const Matrix line = slab_of(top, outer).from(0, inner).transposed();
    T* const x = stage_block(line, 1, length, lines.get(member));
    Candidate* const field = fields.get(member);
    for (int64_t i = 0; i < length; ++i) field[i] = {Ranking::of(x[i], int32_t(i))};
    std::partial_sort(field, field + top.k, field + length);
    for (int64_t place = 0; place < top.k; ++place) {
      const int64_t at = (outer * top.k + place) * top.inner + inner;
      top.indices[at] = Ranking::result(field[place].merit, 1.f);
      commit(top.values, at, 1, x + top.indices[at]);
    }
  });
}

inline void run(Context& context, const TopK& top) {
  if (top.k == 0) return;
  is_floating(top.x.dtype) ? select_in<float>(context, top) : select_in<int32_t>(context, top);
}

}  // namespace ft::cpu::FT_ISA
