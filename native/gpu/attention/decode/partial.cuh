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

// A thread's share of one row's softmax over some of its keys: kPacks runs of kPartDims dims, which
// start kPitch dims apart.
inline constexpr int kPartDims = 4;

template <class Mma, int kPacks = 1, int kPitch = 0>
struct Part {
  using Sums = gpu::Pack<float, kPartDims>;

  Mass<Mma> mass;
  Sums sums[kPacks];

  static FT_DEVICE Part none() { return {Mass<Mma>::none(), {}}; }

  // `dims` counts those that the row has from `first` on.
  static FT_DEVICE Part read(const Mass<Mma>& mass, const float* first, int dims) {
    Part part{mass, {}};
    each_pack(dims,
              [&](int i, int dim) { part.sums[i] = *reinterpret_cast<const Sums*>(first + dim); });
    return part;
  }

  FT_DEVICE void write_sums(float* first, int dims) const {
    each_pack(dims, [&](int i, int dim) { *reinterpret_cast<Sums*>(first + dim) = sums[i]; });
  }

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
      unrolled<kPacks, kPartDims>(
          [&](int pack, int j) { whole.sums[pack][j] += parts[i].sums[pack][j] * worth; });
    });
    return whole;
  }

  // Once it has all of the row's keys.
  FT_DEVICE void write_result(const AttentionProblem& p, int32_t entry, int32_t head, int32_t query,
                              int first) const {
    using T = typename Mma::Element;
    const FinishedRow<Mma> finished(p, head, mass);
    T* const to = static_cast<T*>(p.out.data) + p.out.offset(entry, query, head) + first;
    each_pack(p.value_dim - first, [&](int i, int dim) {
      gpu::Pack<T, kPartDims> out;
      unrolled<kPartDims>([&](int j) { out[j] = T(sums[i][j] * finished.factor); });
      *reinterpret_cast<decltype(out)*>(to + dim) = out;
    });
    if (first == 0) p.store_lse(p.row_index(entry, head, query), finished.lse);
  }

 private:
  template <class Visitor>
  static FT_DEVICE void each_pack(int dims, Visitor visit) {
    unrolled<kPacks>([&](int i) {
      if (i * kPitch < dims) visit(i, i * kPitch);
    });
  }
};

// How a block whose warps share out the keys divides its results among its threads. The work is
// all latency, so they take as many rows at once as their registers allow.
template <class Shape>
struct RowShares {
  static constexpr int kAlong = greater(Shape::kThreads / kBlock, Shape::kDim > 128 ? 16 : 8);
  static constexpr int kAtOnce = Shape::kThreads / kAlong, kPitch = kAlong * kPartDims;
  static_assert(Shape::kDim % kPitch == 0, "the threads cover whole rows");
  using Own = Part<typename Shape::Mma, Shape::kDim / kPitch, kPitch>;

  static FT_DEVICE int first_row() { return threadIdx.x / kAlong; }
  static FT_DEVICE int first_dim() { return threadIdx.x % kAlong * kPartDims; }
};

// What the splits leave in scratch memory. Rows are numbered as in `lse`.
template <class Mma>
struct Partials {
  int32_t splits;
  Mass<Mma>* masses;  // [row, split]
  float* sums;        // [row, split, value_dim]

  template <class Own>
  FT_DEVICE void write(const AttentionProblem& p, int64_t row, int32_t split, int dim,
                       const Own& part) const {
    const int64_t at = row * splits + split;
    if (dim == 0) masses[at] = part.mass;
    part.write_sums(sums + at * p.value_dim + dim, p.value_dim - dim);
  }

  // A thread's dims of a row, summed over every `step`th of `which` splits, kInFlight at a time.
  template <class Own, int kInFlight>
  FT_DEVICE Own sum(const AttentionProblem& p, int64_t row, int dim, Span which,
                    int step = 1) const {
    const Mass<Mma>* const own_masses = masses + row * splits;
    const float* const own_sums = sums + row * splits * p.value_dim + dim;
    Own whole = Own::none();
#pragma unroll 1
    for (int32_t first = which.begin; first < which.end; first += kInFlight * step) {
      whole = whole.template plus<kInFlight>([&](int i) {
        const int32_t split = first + i * step;
        if (split >= which.end) return Own::none();
        return Own::read(own_masses[split], own_sums + split * p.value_dim, p.value_dim - dim);
      });
    }
    return whole;
  }
};

}  // namespace ft::portable::decoding
