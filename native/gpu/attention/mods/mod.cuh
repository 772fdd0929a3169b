// What generated mods are made of. lib/attention/mods/source.ts writes each as a class with:
//
//   kExists                     False where there is no such mod. The rest is then an identity.
//   (captures, sequence, head)  A constructor, which computes what varies with neither position.
//   query<Reader>(position)     A Query: what varies with the query alone, and likewise a Key. The
//   key<Reader>(position)       position must be within the sequence.
//   at<kShifts>(query, key, score, counts)  The rest: a bool, or a Modified. A fault
//                               is noted only if the score `counts`.
//   kFaultsByScore              Whether that can fault: by reading a table, or in int32 arithmetic.
//   kDivides, shifts            Whether it divides whole numbers by a constant, and whether each
//                               such divisor is a power of two, which allows kShifts.
//   kHasSlope                   Whether it has a derivative by the score, and one other than 1.
//   kPartials                   The count of `partial(Nth<i>, query, key, score)`, each a Term.
#pragma once

#include "common/exact_sum.h"
#include "gpu/attention/mods/arguments.h"
#include "gpu/values.cuh"

namespace ft::gpu {

// A query or a key, with the values that were hoisted out of its scores.
template <int kCount>
struct Position {
  static constexpr int kWords = kCount;

  int32_t index;
  int32_t words[greater(kCount, 1)];
};

struct Modified {
  float score, slope;
};

// A score's derivative by one element of a table, which is numbered as in the table's gradient.
template <int kItsTable, bool kItsByQuery, bool kItsByKey>
struct Term {
  static constexpr int kTable = kItsTable;
  static constexpr bool kByQuery = kItsByQuery, kByKey = kItsByKey;

  float derivative;
  int64_t element;
};

template <int>
struct Nth {};

// How a table is read. The compiler may move these loads, and share them.
struct FreeReader {
  template <class T>
  static FT_DEVICE T read(const T* from) {
    return __ldg(from);
  }
};

class Mod {
 public:
  FT_DEVICE explicit Mod(const Captures& its) : captures(its) {}

  // The tests on dims that are never indexed fold away.
  FT_DEVICE void report_faults(Fault* record) const {
    report(record, fault_);
#pragma unroll
    for (int table = 0; table < kMaxTables; ++table) {
#pragma unroll
      for (int dim = 0; dim < kMaxTableRank; ++dim) {
        const uint32_t highest = highest_[table][dim], last = last_index(table, dim);
        if (highest > last) report(record, {Fault::ModIndex, int32_t(highest), last + 1});
      }
    }
  }

  const Captures& captures;

 protected:
  // With kDense, the last index has a stride of 1. An index that cannot be negative is unsigned.
  template <class T, bool kDense, class Reader = FreeReader, class... Indices>
  FT_DEVICE auto load(int table, bool counts, Indices... indices) {
    const T* from = static_cast<const T*>(captures.tables[table].data);
    [[maybe_unused]] int dim = 0;
    [[maybe_unused]] const auto descend = [&](auto given) {
      const uint32_t index = kIsSame<decltype(given), uint32_t>
                                 ? given
                                 : wrapped_index(given, captures.tables[table].sizes[dim]);
      highest_[table][dim] = greater(highest_[table][dim], counts ? index : 0);
      const bool is_dense = kDense && dim + 1 == sizeof...(indices);
      // Scores that share a row then share its address, and each adds its index in one instruction.
      if (is_dense && dim > 0) from = static_cast<const T*>(opaque_address(from));
      from += lesser(index, last_index(table, dim)) *
              (is_dense ? 1 : captures.tables[table].strides[dim]);
      ++dim;
    };
    (descend(indices), ...);
    if constexpr (sizeof(T) == 2) {
      return float(bit_cast<T>(Reader::read(reinterpret_cast<const uint16_t*>(from))));
    } else {
      return Reader::read(from);
    }
  }

  template <class... Indices>
  FT_DEVICE int64_t element(int table, Indices... indices) const {
    int64_t flat = 0;
    [[maybe_unused]] int dim = 0;
    ((flat =
          flat * captures.tables[table].sizes[dim] +
          lesser(wrapped_index(indices, captures.tables[table].sizes[dim]), last_index(table, dim)),
      ++dim),
     ...);
    return flat;
  }

  // Passes on the `result` of an int32 function, and notes what is wrong with it.
  template <ScalarFunction kFunction, class... Operands>
  FT_DEVICE int32_t checked(int32_t result, bool counts, Operands... operands) {
    const Fault::Kind fault = fault_of<kFunction>(operands...);
    fault_ = counts && fault != Fault::None ? fault : fault_;
    return result;
  }

  static FT_DEVICE bool is_power_of_two(int32_t x) { return x > 0 && (x & (x - 1)) == 0; }

  // As in common/scalar.h, for a divisor that many scores share, and so the work on its reciprocal.
  template <bool kShifts>
  static FT_DEVICE int32_t floorDiv(int32_t x, int32_t y) {
    if constexpr (kShifts) return x >> (31 - __clz(y));
    // Rounding down, x / y is ~(~x / y), and x / -y is ~((x - 1) / y).
    const int32_t is_negative = y < 0, flip = -(x < is_negative);
    const uint32_t top = scalar::sub(x, is_negative) ^ flip,
                   bottom = greater<uint32_t>(scalar::abs(y), 1);
    const uint32_t estimate = __umulhi(top, ~0u / bottom);
    const uint32_t quotient = estimate + (top - estimate * bottom >= bottom);
    return unless_zero(y, quotient ^ flip ^ -is_negative);
  }

  template <bool kShifts>
  static FT_DEVICE int32_t remainder(int32_t x, int32_t y) {
    if constexpr (kShifts) return x & (y - 1);
    return unless_zero(y, scalar::sub(x, scalar::mul(floorDiv<false>(x, y), y)));
  }

 private:
  // A choice would become a branch for each score.
  static FT_DEVICE int32_t unless_zero(int32_t divisor, int32_t result) {
    return result & -(divisor != 0);
  }

  FT_DEVICE uint32_t last_index(int table, int dim) const {
    return captures.tables[table].sizes[dim] - 1;
  }

  uint32_t highest_[kMaxTables][kMaxTableRank] = {};
  Fault::Kind fault_ = Fault::None;
};

// All but `at` of a mod that was not given.
struct NoMod : Mod {
  static constexpr bool kExists = false, kHasSlope = false, kDivides = false,
                        kFaultsByScore = false;
  static constexpr bool shifts = false;
  static constexpr int kPartials = 0;
  using Query = Position<0>;
  using Key = Position<0>;

  FT_DEVICE NoMod(const Captures& its, const Sequence&, int32_t) : Mod(its) {}
  template <class>
  FT_DEVICE Query query(int32_t position) const {
    return {position};
  }
  template <class>
  FT_DEVICE Key key(int32_t position) const {
    return {position};
  }
};

// A position that may lie past its sequence's end, where the hoisted values are those of the last.
template <Axis kAxis, class Reader = FreeReader, class AMod>
FT_DEVICE auto position_of(AMod& mod, const Band& band, int32_t index) {
  const int32_t within =
      greater(lesser(index, (kAxis == Axis::Queries ? band.queries : band.keys) - 1), 0);
  if constexpr (kAxis == Axis::Queries) {
    auto query = mod.template query<Reader>(within);
    return query.index = index, query;
  } else {
    auto key = mod.template key<Reader>(within);
    return key.index = index, key;
  }
}

// A score that the masks have made -infinity stays so, and passes nothing back.
template <class Score>
FT_DEVICE Modified modify_visible(Score& mod, const typename Score::Query& query,
                                  const typename Score::Key& key, float score, bool is_visible) {
  const Modified modified = mod.template at<false>(query, key, score, is_visible);
  const float result = is_visible ? modified.score : -kInfinity;
  return {result, result == -kInfinity ? 0.f : modified.slope};
}

}  // namespace ft::gpu
