// Dropout's choices for one shard of a tensor.
#pragma once

#include "common/kernels.h"

namespace ft {

// Element i of the dense `kept` is true where Dropout keeps the whole tensor's element `place(i)`.
struct DropoutMask {
  static constexpr int kSpan = 4;  // As many as one Philox call serves.

  bool* kept;
  int64_t count;
  const RandomState* state;
  uint32_t threshold;
  int32_t rank;
  int64_t first, sizes[kMaxRank], strides[kMaxRank];  // Where the shard lies in the whole.

  FT_INLINE int64_t place(int64_t index) const {
    int64_t at = first;
    for (int dim = rank - 1; dim >= 0; index /= sizes[dim--])
      at += index % sizes[dim] * strides[dim];
    return at;
  }

  FT_INLINE void draw_span(int64_t span) const {
    RandomWords words{};
    int64_t drawn = -1;
    for (int64_t i = span * kSpan; i < (span + 1) * kSpan && i < count; ++i) {
      const int64_t at = place(i);
      if (at / 4 != drawn) words = philox(*state, drawn = at / 4);
      kept[i] = words.word[at % 4] >= threshold;
    }
  }
};

}  // namespace ft
