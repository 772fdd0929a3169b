// The largest elements of each line.
#pragma once

#include <algorithm>

#include "cpu/kernels/reduce.h"

namespace ft::cpu::FT_ISA {

// A type of this namespace, so that the sorting code made for it is this instruction set's own.
struct Candidate {
  int64_t rank;

  bool operator<(const Candidate& other) const { return rank > other.rank; }
};

template <class T>
void select_in(Context& context, const TopK& top) {
  using Ranking = ArgMaxReducer<T>;
  const int64_t length = top.length;
  const Team team(context, top.outer * top.inner, 4 * length + 64 * top.k);
  const Scratch<T> lines(context, length, team.size());
  const Scratch<Candidate> buffers(context, length, team.size());
  team.for_each([&](int64_t item, int member) {
    const int64_t outer = item / top.inner, inner = item % top.inner;
    const Matrix line = slab_of(top, outer).from(0, inner).transposed();
    T* const x = stage_block(line, 1, length, lines.get(member));
    Candidate* const candidates = buffers.get(member);
    for (int64_t i = 0; i < length; ++i) candidates[i] = {Ranking::of(x[i], int32_t(i))};
    std::partial_sort(candidates, candidates + top.k, candidates + length);
    for (int64_t place = 0; place < top.k; ++place) {
      const int64_t at = (outer * top.k + place) * top.inner + inner;
      top.indices[at] = Ranking::result(candidates[place].rank, 1.f);
      commit(top.values, at, 1, x + top.indices[at]);
    }
  });
}

inline void run(Context& context, const TopK& top) {
  if (top.k == 0) return;
  is_floating(top.x.dtype) ? select_in<float>(context, top) : select_in<int32_t>(context, top);
}

}  // namespace ft::cpu::FT_ISA
