// A softmax over some of a row's keys, and how such parts add up to the whole.
#pragma once

#include "gpu/attention/portable/tiles.cuh"

namespace ft::portable::decoding {

// e^(score - maximum). A row that has seen no key must not compute -infinity less -infinity.
template <class Mma>
FT_DEVICE float weight_of(float score, float maximum) {
  return Mma::exp2((score - (maximum == -kInfinity ? 0.f : maximum)) * kLog2E);
}

// The two stay apart until the end: as one lse, a large maximum would round the total away.
template <class Mma>
struct alignas(8) Mass {
  float maximum, total;  // Of the scores, and of their weights against that maximum.

  static FT_DEVICE Mass none() { return {-kInfinity, 0.f}; }

  // What sums that were weighted against this maximum are worth in `whole`.
  FT_DEVICE float worth_in(Mass whole) const { return weight_of<Mma>(maximum, whole.maximum); }

  FT_DEVICE Mass operator+(Mass other) const {
    Mass sum{fmaxf(maximum, other.maximum), 0.f};
    sum.total = total * worth_in(sum) + other.total * other.worth_in(sum);
    return sum;
  }
};

// Takes the mass of all of a row's keys and adds the sink, which is one more key whose value is 0.
template <class Mma>
struct FinishedRow {
  float lse;
  float factor;  // From the weighted sum of values to the output.

  FT_DEVICE FinishedRow(const AttentionProblem& p, int32_t head, Mass<Mma> keys) {
    const Mass<Mma> whole = p.sinks ? keys + Mass<Mma>{p.sinks[head], 1.f} : keys;
    lse = whole.maximum + logf(whole.total);
    factor = whole.total == 0 ? 0.f : keys.worth_in(whole) / whole.total;
  }
};

// What the splits leave in scratch memory. Rows are numbered as in `lse`.
template <class Mma>
struct Partials {
  int32_t splits;
  Mass<Mma>* masses;  // [row, split]
  float* sums;        // [row, split, value_dim]
};

}  // namespace ft::portable::decoding
