// A grouped product as its kernels see it. A small kernel first lists the tiles of rows, so that
// the groups' sizes never leave the device. No sum is split, and so a row's bits depend on no
// other.
#pragma once

#include <type_traits>

#include "common/dtype.h"
#include "gpu/context.h"

namespace ft::grouped {

inline constexpr int kTileRows = 128;

// How the operands lie: a is [m, k], and b is [n, k] or [k, n]; or a is [k, m], and b is [k, n].
enum class Layout { ByTransposed, ByPlain, AlongDepth };

// Each row starts at a multiple of 16 bytes, and is filled up to one. An operand's is with zeros.
struct Matrices {
  void* data;
  int64_t group_stride, pitch;
};

// Up to kTileRows rows of one group, or along the depth all of its terms. The rows that follow the
// last group have group -1.
struct Span {
  int32_t group, first, end;
};

// A tile of the result, and the terms that it sums.
struct Job {
  int32_t group, row, end_row, column, depth, end_depth;
};

enum class Operand { None, A, B };

// That operand is a table of `rows`, which has the row for each of the places that the groups share
// out. Only Hopper's kernel takes one.
struct Lookup {
  Operand operand;
  const int32_t* indices;
  int32_t rows;
};

struct Problem {
  DType dtype;
  Layout layout;
  Matrices a, b, out, bias;  // The last is optional, and has a row for each group.
  int32_t groups, m, n, k;
  Span* spans;
  int32_t* span_count;
  int32_t most_spans;
  bool widens;  // Only along the depth: `out` is float32, whatever `dtype` is.
  Lookup lookup;

  FT_INLINE int32_t tiles_in_span() const {
    return layout == Layout::AlongDepth ? ceil_div(m, kTileRows) : 1;
  }

  template <class T>
  FT_INLINE const T* bias_of(const Job& job) const {
    if (!bias.data || job.group < 0) return nullptr;
    return static_cast<const T*>(bias.data) + job.group * bias.pitch;
  }

  int64_t most_jobs(int columns) const {
    return int64_t(most_spans) * tiles_in_span() * ceil_div(n, columns);
  }
};

// The tiles of kColumns, in bands of a few tiles of rows, so that those in flight share operands.
// Each index has kStacked of them, one above the other, of which the last may have no rows.
template <Layout kLayout, int kColumns, uint32_t kStacked = 1>
class Jobs {
 public:
  FT_INLINE explicit Jobs(const Problem& p)
      : p_(p),
        spans_(*p.span_count),
        in_span_(ceil_div<uint32_t>(p.tiles_in_span(), kStacked)),
        down_(kLayout == Layout::AlongDepth ? spans_ * in_span_ : ceil_div(spans_, kStacked)),
        across_(ceil_div(p.n, kColumns)) {}

  FT_INLINE uint32_t count() const { return down_ * across_; }

  FT_INLINE Job at(uint32_t index, uint32_t place = 0) const {
    constexpr uint32_t kBand = 8 / kStacked;
    const uint32_t top = index / across_ / kBand * kBand, within = index - top * across_;
    const uint32_t height = lesser(kBand, down_ - top), stack = top + within % height;
    const int32_t column = within / height * kColumns;
    if constexpr (kLayout == Layout::AlongDepth) {
      const Span span = p_.spans[stack / in_span_];
      const int32_t row = (stack % in_span_ * kStacked + place) * kTileRows;
      return {span.group, row, p_.m, column, span.first, span.end};
    } else {
      const uint32_t tile = stack * kStacked + place;
      const Span span = kStacked == 1 || tile < spans_ ? p_.spans[tile] : Span{-1, 0, 0};
      return {span.group, span.first, span.end, column, 0, span.group < 0 ? 0 : p_.k};
    }
  }

 private:
  const Problem& p_;
  const uint32_t spans_, in_span_, down_, across_;
};

// Calls `visit` with the layout as a constant.
template <class Visitor>
void with_layout(Layout layout, Visitor visit) {
  if (layout == Layout::ByTransposed)
    return visit(std::integral_constant<Layout, Layout::ByTransposed>{});
  if (layout == Layout::ByPlain) return visit(std::integral_constant<Layout, Layout::ByPlain>{});
  visit(std::integral_constant<Layout, Layout::AlongDepth>{});
}

// Each vendor defines this.
void multiply(const gpu::Context& context, const Problem& problem);

}  // namespace ft::grouped
