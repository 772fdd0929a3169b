#pragma once

#include "common/portable.h"

namespace ft {

// The half-open range [begin, end).
struct Span {
  int32_t begin, end;

  FT_INLINE bool empty() const { return end <= begin; }
  FT_INLINE int32_t size() const { return empty() ? 0 : end - begin; }
  FT_INLINE bool contains(int32_t index) const { return begin <= index && index < end; }

  // Its elements from the `from`th up to the `to`th, which are clamped into it.
  FT_INLINE Span part(int32_t from, int32_t to) const {
    const int32_t last = greater(lesser(to, size()), 0);
    return {begin + greater(lesser(from, last), 0), begin + last};
  }

  // The tiles of `length` positions that hold any of this range.
  FT_INLINE Span tiles(int32_t length) const {
    return empty() ? Span{0, 0} : Span{begin / length, ceil_div(end, length)};
  }
};

// Positions, and the sum of two of them, fit in 32 bits.
inline constexpr int32_t kMaxSequence = (1 << 30) - 1024;

// Causal masks and windows in one form: a query sees a key where lowest <= key - query <= highest.
struct Band {
  int32_t queries, keys;    // The two lengths.
  int32_t lowest, highest;  // Neither is further from 0 than the longer length.

  // The keys that any of `rows` sees.
  FT_INLINE Span keys_of(Span rows) const {
    return {greater(rows.begin + lowest, 0), lesser(lesser(rows.end, queries) + highest, keys)};
  }

  // The queries that see any of `columns`.
  FT_INLINE Span queries_of(Span columns) const {
    return {greater(columns.begin - highest, 0),
            lesser(lesser(columns.end, keys) - lowest, queries)};
  }

  // The tiles of `length` keys that `covers` holds for.
  FT_INLINE Span whole_tiles(Span rows, int32_t length) const {
    return {ceil_div(greater(rows.end - 1 + lowest, 0), length),
            greater(lesser(rows.begin + highest + 1, keys), 0) / length};
  }

  // Whether all of `columns` exist and all of `rows` see them, so that the tile needs no mask.
  // It has no branch, so that a kernel can work it out under its products.
  FT_INLINE bool covers(Span rows, Span columns) const {
    return (columns.end <= keys) & (columns.end - 1 - rows.begin <= highest) &
           (columns.begin - (rows.end - 1) >= lowest);
  }
};

}  // namespace ft
