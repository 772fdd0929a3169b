#pragma once

#include "common/score.h"
#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

// A thread's terms for kColumns of a warpgroup's scores, from a panel whose rows are queries.
template <Axis kDown, class Term, int kColumns, bool kInPairs = sizeof(Term) == 2>
class Terms {
 public:
  template <class Panel>
  FT_DEVICE Terms(Panel& panel, int first_row, int row_mask) {
    const uint32_t row = opaque({0, first_row + thread_row()}).first_row;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int half = Sums::half_of(i), column = Sums::column_of(i);
      if constexpr (kDown == Axis::Queries) {
        const auto pair = *reinterpret_cast<const gpu::Pack<Term, 2>*>(
            find(panel, row & row_mask, column + thread_column()) +
            (8 * half & row_mask) * kPanelColumns<Term>);
        terms_[i] = pair[0], terms_[i + 1] = pair[1];
      } else {
        terms_[i] = find(panel, thread_column(), row + 8 * half)[column * kPanelColumns<Term>];
        terms_[i + 1] =
            find(panel, thread_column() + 1, row + 8 * half)[column * kPanelColumns<Term>];
      }
    }
  }

  FT_DEVICE void add_to(float* scores) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      if constexpr (sizeof(Term) == 1) {
        if (!terms_[i]) scores[i] = -kInfinity;
      } else {
        scores[i] = terms_[i] < kMaskingBias ? -kInfinity : scores[i] + terms_[i];
      }
    }
  }

 private:
  using Sums = Accumulator<kColumns>;

  template <class Panel>
  static FT_DEVICE const Term* find(Panel& panel, int query, uint32_t key) {
    const uint32_t byte = key * sizeof(Term) % kPanelRowBytes;
    return reinterpret_cast<const Term*>(reinterpret_cast<const char*>(&panel.chunk(query, byte)) +
                                         byte % 16);
  }

  Term terms_[kColumns / 2];
};

// In 16 bits, ldmatrix lays them out as the scores are.
template <Axis kDown, class Term, int kColumns>
class Terms<kDown, Term, kColumns, true> {
 public:
  template <class Panel>
  FT_DEVICE Terms(Panel& panel, int first_row, int row_mask) {
    const uint32_t lane = opaque({0, lane_index()}).first_row,
                   row = first_row + 16 * warp_in_group();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint4& chunk =
          kDown == Axis::Queries
              ? panel.chunk((row + lane % 16) & row_mask, 2 * (column + lane / 16 * 8))
              : panel.chunk(column + lane / 16 * 8 + lane % 8,
                            2 * (row + lane / 8 % 2 * 8) % kPanelRowBytes);
      load_matrices<kDown == Axis::Keys>(pairs_.words + column / 4, shared_address(&chunk));
    }
  }

  // As unsigned numbers, the terms that mask are the greatest. One test so serves all of them.
  FT_DEVICE void add_to(float* scores) const {
    uint32_t greatest = 0;
#pragma unroll
    for (const uint32_t pair : pairs_.words) greatest = greater_halves(greatest, pair);
    const float2 least = unpack<Term>(greatest);
    const bool masks = __any_sync(~0u, !(least.x >= kMaskingBias && least.y >= kMaskingBias));
    masks ? add_each<true>(scores) : add_each<false>(scores);
  }

 private:
  template <bool kMasks>
  FT_DEVICE void add_each(float* scores) const {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const float2 pair = unpack<Term>(pairs_.words[i / 2]);
      const float term = i % 2 ? pair.y : pair.x;
      scores[i] = kMasks && term < kMaskingBias ? -kInfinity : scores[i] + term;
    }
  }

  Fragments<Term, kColumns> pairs_;
};

}  // namespace ft::sm90
