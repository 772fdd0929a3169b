// Reductions along the middle dim. Long lines are cut into segments, by shape alone, whose totals
// are merged in order.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

// A reducer has a `Total` that `of` makes from one element and `merge` from two totals. Floats are
// summed in double, which keeps up with memory and makes the order all but irrelevant.
template <class T>
struct SumReducer {
  using Element = T;
  using Total = std::conditional_t<kIsFloating<T>, double, uint64_t>;

  static Total identity() { return 0; }
  static Total of(T x, int32_t) { return Total(x); }
  static Total merge(Total a, Total b) { return a + b; }
  static T result(Total total, float scale) { return kIsFloating<T> ? T(total * scale) : T(total); }
};

template <class T, bool kLargest>
struct ExtremeReducer {
  using Element = T;
  using Total = T;

  static T identity() {
    if constexpr (kIsFloating<T>) return kLargest ? -kInfinity : kInfinity;
    return T(kLargest ? INT32_MIN : INT32_MAX);
  }
  static T of(T x, int32_t) { return x; }
  static T merge(T a, T b) { return kLargest ? scalar::maximum(a, b) : scalar::minimum(a, b); }
  static T result(T total, float) { return total; }
};

// An integer in the order of ArgMax: NaN above everything, and the two zeros equal.
FT_INLINE int32_t rank_of(int32_t x) { return x; }
FT_INLINE int32_t rank_of(float x) {
  const int32_t word = bit_cast<int32_t>(x), magnitude = word & INT32_MAX;
  return x != x ? INT32_MAX : word < 0 ? -magnitude : magnitude;
}

// The rank above the inverted index, so that the largest total is the first of the best.
template <class T>
struct ArgMaxReducer {
  using Element = T;
  using Total = int64_t;

  static Total identity() { return INT64_MIN; }
  static Total of(T x, int32_t index) {
    return Total(uint64_t(rank_of(x)) << 32 | ~uint32_t(index));
  }
  static Total merge(Total a, Total b) { return greater(a, b); }
  static int32_t result(Total total, float) { return int32_t(~uint32_t(total)); }
};

// [length, inner] at one outer index.
inline Matrix slab_of(const Lines& lines, int64_t outer) {
  return {advance(lines.x, outer * lines.x.strides[0]), lines.x.strides[1], lines.x.strides[2]};
}

// Below this length, merging a vector's lanes costs more than filling them saves.
inline constexpr int64_t kShortLine = 64;

template <class Reducer>
class Reduction {
  using T = typename Reducer::Element;
  using Total = typename Reducer::Total;

 public:
  explicit Reduction(const Reduce& reduce)
      : reduce_(reduce),
        lengthwise_(reduce.length >= kShortLine && (reduce.inner == 1 || reduce.x.strides[1] == 1)),
        width_(lengthwise_ ? 1 : lesser(reduce.inner, kStrip)),
        strips_(ceil_div(reduce.inner, width_)),
        segment_(greater(kSegmentElements / width_, kShortestSegment)),
        segments_(greater<int64_t>(1, ceil_div(reduce.length, segment_))) {}

  void run(Context& context) const {
    FaultRecord faults;
    const int64_t strips = reduce_.outer * strips_;
    const Scratch<Total> partials(context, segments_ > 1 ? strips * segments_ * width_ : 0);
    const int64_t cycles = lesser(segment_, reduce_.length) * width_ / 2 + 50;
    Team(context, strips * segments_, cycles).for_each([&](int64_t item, int) {
      Total totals[kStrip];
      reduce_segment(segments_ > 1 ? partials.get() + item * width_ : totals, item);
      if (segments_ == 1) write(item, totals, faults);
    });
    if (segments_ == 1) return faults.raise();
    Team(context, strips, segments_ * width_).for_each([&](int64_t strip, int) {
      const Tile<Total> totals{partials.get() + strip * segments_ * width_, width_};
      for (int64_t segment = 1; segment < segments_; ++segment) {
        merge_into(totals[0], totals[segment], width_);
      }
      write(strip, totals[0], faults);
    });
    faults.raise();
  }

 private:
  static constexpr int64_t kBuffer = 2048, kStrip = 512, kSpread = 32;
  static constexpr int64_t kSegmentElements = 32768, kShortestSegment = 256;

  static void merge_into(Total* totals, const Total* others, int64_t count) {
    FT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) totals[i] = Reducer::merge(totals[i], others[i]);
  }

  int64_t first_column(int64_t strip) const { return strip % strips_ * width_; }
  int64_t columns(int64_t strip) const {
    return lesser(width_, reduce_.inner - first_column(strip));
  }

  void reduce_segment(Total* totals, int64_t item) const {
    const int64_t strip = item / segments_, begin = item % segments_ * segment_;
    const int64_t end = lesser(begin + segment_, reduce_.length);
    const Matrix x = slab_of(reduce_, strip / strips_).from(0, first_column(strip));
    if (lengthwise_) {
      *totals = reduce_line(x.transposed(), begin, end);
    } else {
      fill(totals, width_, Reducer::identity());
      reduce_columns(totals, x, begin, end, columns(strip));
    }
  }

  // Deals the elements out to kSpread totals, so that the loop runs in vectors.
  static Total reduce_line(const Matrix& line, int64_t begin, int64_t end) {
    alignas(64) T buffer[kBuffer];
    Total totals[kSpread];
    fill(totals, kSpread, Reducer::identity());
    for (int64_t first = begin; first < end; first += kBuffer) {
      const int64_t count = lesser(kBuffer, end - first);
      const T* const x = stage_block(line.from(0, first), 1, count, buffer);
      for (int64_t at = 0; at < count; at += kSpread) {
        const int32_t lanes = int32_t(lesser(kSpread, count - at));
        FT_INDEPENDENT
        for (int32_t i = 0; i < lanes; ++i) {
          totals[i] = Reducer::merge(totals[i], Reducer::of(x[at + i], int32_t(first + at + i)));
        }
      }
    }
    FT_UNROLL
    for (int64_t half = kSpread / 2; half > 0; half /= 2) merge_into(totals, totals + half, half);
    return totals[0];
  }

  static void reduce_columns(Total* totals, const Matrix& x, int64_t begin, int64_t end,
                             int64_t columns) {
    alignas(64) T buffer[kBuffer];
    const int64_t height = kBuffer / columns;
    for (int64_t first = begin; first < end; first += height) {
      const int64_t rows = lesser(height, end - first);
      const Tile<T> block{stage_block(x.from(first, 0), rows, columns, buffer), columns};
      for (int64_t row = 0; row < rows; ++row) {
        FT_INDEPENDENT
        for (int64_t i = 0; i < columns; ++i) {
          totals[i] = Reducer::merge(totals[i], Reducer::of(block[row][i], int32_t(first + row)));
        }
      }
    }
  }

  void write(int64_t strip, const Total* totals, FaultRecord& faults) const {
    decltype(Reducer::result(Total(), 0.f)) results[kStrip];
    const int64_t count = columns(strip);
    for (int64_t i = 0; i < count; ++i) results[i] = Reducer::result(totals[i], reduce_.scale);
    if constexpr (std::is_same_v<Reducer, SumReducer<int32_t>>) {
      for (int64_t i = 0; i < count; ++i) {
        if (!scalar::fits_int32(totals[i])) faults.report(Fault::Overflow);
      }
    }
    commit(reduce_.out, strip / strips_ * reduce_.inner + first_column(strip), count, results);
  }

  const Reduce& reduce_;
  const bool lengthwise_;  // Whether vectors run along one line, or across a strip of lines.
  const int64_t width_, strips_, segment_, segments_;
};

template <class T>
void reduce_in(Context& context, const Reduce& reduce) {
  switch (reduce.kind) {
    case ReduceKind::Sum:
      return Reduction<SumReducer<T>>(reduce).run(context);
    case ReduceKind::Max:
      return Reduction<ExtremeReducer<T, true>>(reduce).run(context);
    case ReduceKind::Min:
      return Reduction<ExtremeReducer<T, false>>(reduce).run(context);
    case ReduceKind::ArgMax:
      return Reduction<ArgMaxReducer<T>>(reduce).run(context);
  }
}

// Short lines go faster side by side, which leaves the output's layout as it is.
inline Reduce with_short_lines_in_lanes(Reduce reduce) {
  if (reduce.inner == 1 && reduce.length < kShortLine) {
    reduce.inner = reduce.outer;
    reduce.outer = 1;
    reduce.x.strides[2] = reduce.x.strides[0];
  }
  return reduce;
}

inline void run(Context& context, const Reduce& given) {
  if (given.outer == 0 || given.inner == 0) return;
  const Reduce reduce = with_short_lines_in_lanes(given);
  is_floating(reduce.x.dtype) ? reduce_in<float>(context, reduce)
                              : reduce_in<int32_t>(context, reduce);
}

}  // namespace ft::cpu::FT_ISA
