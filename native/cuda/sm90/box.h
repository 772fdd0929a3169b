// Where a tile starts in a tensor map.
#pragma once

#include "common/attention.h"

namespace ft::sm90 {

struct Box {
  int position, head, batch, shift;

  FT_INLINE Box moved(int rows) const { return {position + rows, head, batch, shift}; }
};

inline constexpr int kRaggedRows = 1 << 30;
// Times kRaggedRows this is 2^64, which an address does not notice.
inline constexpr int64_t kWrapBytes = int64_t(1) << 34;

// Row `position` of a sequence of `length` rows, whose first is row `first` of the whole tensor.
// `shift` steps by rows, as positions do. `batch` steps by kWrapBytes less a row, and so takes back
// the kRaggedRows that the position is too far by.
FT_INLINE Box ragged_box(int head, int first, int length, int position) {
  return {kRaggedRows - length + position, head, kRaggedRows, first + length};
}

// A ragged map has no dim for the batch, so there an entry must be a whole number of rows.
struct RowSteps {
  int64_t pitch;  // In elements. A dim of size 1 has no stride to go by, but must have a legal one.
  int64_t per_entry;

  FT_INLINE RowSteps(const HeadTensor& tensor, int batch, int positions)
      : pitch(positions > 1 ? tensor.position_stride
              : batch > 1   ? tensor.batch_stride
                            : 16),
        per_entry(batch > 1 && pitch > 0 ? tensor.batch_stride / pitch : 0) {}
};

// Whether one box serves both k and v, and can reach all of them.
inline bool has_ragged_maps(const AttentionProblem& p) {
  const RowSteps k(p.k, p.batch, p.keys), v(p.v, p.batch, p.keys);
  const bool whole = p.batch == 1 || (k.per_entry * k.pitch == p.k.batch_stride &&
                                      k.per_entry * v.pitch == p.v.batch_stride);
  return whole && k.per_entry * p.batch + p.keys < INT32_MAX &&
         2 * greater(k.pitch, v.pitch) < kWrapBytes;
}

}  // namespace ft::sm90
