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
  Lse lse;
  float factor;  // From the weighted sum of values to the output.

  FT_DEVICE FinishedRow(const AttentionProblem& p, int32_t head, Mass<Mma> keys) {
    const Mass<Mma> whole = p.sinks ? keys + Mass<Mma>{p.sinks[head], 1.f} : keys;
    lse = Lse::of(whole.maximum, logf(whole.total));
    factor = whole.total == 0 ? 0.f : keys.worth_in(whole) / whole.total;
  }
};

// A thread's share of one row's softmax over some of its keys.
inline constexpr int kPartDims = 4;

template <class Mma>
struct Part {
  using Sums = gpu::Pack<float, kPartDims>;

  Mass<Mma> mass;
  Sums sums;

  static FT_DEVICE Part none() { return {Mass<Mma>::none(), {}}; }

  // Adds `read(0)` to `read(kCount - 1)`, in that order. All are read before any is used.
  template <int kCount, class Reader>
  FT_DEVICE Part plus(Reader read) const {
    Part parts[1 + kCount] = {*this}, whole = none();
    unrolled<kCount>([&](int i) { parts[1 + i] = read(i); });
    unrolled<1 + kCount>(
        [&](int i) { whole.mass.maximum = fmaxf(whole.mass.maximum, parts[i].mass.maximum); });
    unrolled<1 + kCount>([&](int i) {
      const float worth = parts[i].mass.worth_in(whole.mass);
      whole.mass.total += parts[i].mass.total * worth;
      unrolled<kPartDims>([&](int j) { whole.sums[j] += parts[i].sums[j] * worth; });
    });
    return whole;
  }

  // Once it has all of the row's keys.
  FT_DEVICE void write_result(const AttentionProblem& p, int32_t entry, int32_t head, int32_t query,
                              int dim) const {
    using T = typename Mma::Element;
    const FinishedRow<Mma> finished(p, head, mass);
    gpu::Pack<T, kPartDims> out;
    unrolled<kPartDims>([&](int i) { out[i] = T(sums[i] * finished.factor); });
    T* const to = static_cast<T*>(p.out.data) + p.out.offset(entry, query, head);
    *reinterpret_cast<decltype(out)*>(to + dim) = out;
    if (dim == 0) p.store_lse(p.row_index(entry, head, query), finished.lse);
  }
};

// What the splits leave in scratch memory. Rows are numbered as in `lse`.
template <class Mma>
struct Partials {
  int32_t splits;
  Mass<Mma>* masses;  // [row, split]
  float* sums;        // [row, split, value_dim]

  // A thread's dims of one row, in each split.
  struct Parts {
    using Sums = typename Part<Mma>::Sums;

    Mass<Mma>* masses;
    Sums* sums;
    int32_t stride;

    FT_DEVICE Part<Mma> read(int32_t split) const { return {masses[split], sums[split * stride]}; }
  };

  FT_DEVICE Parts parts(const AttentionProblem& p, int64_t row, int dim) const {
    float* const first = sums + row * splits * p.value_dim + dim;
    return {masses + row * splits, reinterpret_cast<typename Parts::Sums*>(first),
            p.value_dim / kPartDims};
  }

  FT_DEVICE void write(const AttentionProblem& p, int64_t row, int32_t split, int dim,
                       const Part<Mma>& part) const {
    const Parts to = parts(p, row, dim);
    if (dim == 0) to.masses[split] = part.mass;
    to.sums[split * to.stride] = part.sums;
  }
};

}  // namespace ft::portable::decoding
