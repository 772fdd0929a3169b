// The pointwise half of the backward pass, for all three of its kernels: P again from the scores,
// and dS = P (dP - delta). P waits for dP in 16 bits, which frees the registers of its float form
// early.
#pragma once

#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/softmax.cuh"

namespace ft::sm90 {

// What the pass over keys needs to know of each query of a tile. A padding row's `lse` is
// +infinity.
template <int kQueries>
struct alignas(16) RowStatistics {
  float lse[kQueries];  // In base 2.
  float delta[kQueries];
};

// A query's statistic for a thread's element: by its row, or in a transposed tile by its column.
struct ByRow : RowPair {
  FT_DEVICE float operator()(int which_half, int) const { return half[which_half]; }
};

struct ByColumn {
  const float* values;

  FT_DEVICE float operator()(int, int column) const {
    const float2 pair = reinterpret_cast<const float2*>(values + thread_column())[column / 2];
    return column % 2 ? pair.y : pair.x;
  }
};

// Whether dP starts only after `modify`, which the general variant's options have no room beside.
template <class Variant, int kHeldFloats>
inline constexpr bool kDefersDp = Variant::kGeneral && !Variant::kGenerated && kHeldFloats >= 128;

template <class T, Axis kDown, int kColumns, class Variant>
struct Weights {
  using Job = typename Variant::Job;
  static constexpr bool kHasSlopes = Variant::kHasSlopes;

  Fragments<T, kColumns> values;  // Negated where dropped, until `apply_dropout`.
  Fragments<typename Variant::Slope, kColumns> slopes;  // Of each score by its product.

  // From products to scores.
  template <class Visit>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Variant& variant, const Job& job,
                        Patch patch, Visit& visit) {
    if constexpr (kHasSlopes) {
      variant.template modify<kDown>(scores, slopes, job, patch, visit);
    } else {
      variant.template modify<kDown>(scores, job, patch, visit);
    }
  }

  // From scores to weights.
  template <class Visit, class Statistic>
  FT_DEVICE void recompute(Accumulator<kColumns>& scores, const Variant& variant, const Job& job,
                           Patch patch, const Visit& visit, Statistic lse) {
    scores.each([&](float& score, int half, int column) {
      score = exp2_approx(variant.exponent(score, lse(half, column)));
    });
    if constexpr (Variant::kDrops)
      variant.template each_dropped<kDown>(scores, job, patch, visit,
                                           [](float& weight) { weight = -weight; });
    narrow(values, scores);
  }

  // Turns dP into the gradient of the scores, in place.
  template <class Statistic>
  FT_DEVICE void differentiate(Accumulator<kColumns>& gradient, const Variant& variant,
                               Statistic delta) const {
    if constexpr (Variant::kDrops) {
      if (variant.drops()) {
        combine(gradient, values, [&](float d, float weight, int) {
          return weight > 0.f ? d * variant.keep_scale() : 0.f;
        });
      }
    }
    combine(gradient, values, [&](float d, float weight, int i) {
      return (Variant::kDrops ? fabsf(weight) : weight) *
             (d - delta(gradient.half_of(i), gradient.column_of(i)));
    });
  }

  // Carries that gradient back through the softcap or the score mod, to the products.
  FT_DEVICE void narrow_gradient(Fragments<T, kColumns>& to, Accumulator<kColumns>& gradient,
                                 const Variant& variant) const {
    if constexpr (kHasSlopes) {
      if (variant.has_slopes())
        combine(gradient, slopes, [](float d, float slope, int) { return d * slope; });
    }
    narrow(to, gradient);
  }

  // Leaves what dV sums, but for dropout's scale.
  FT_DEVICE void apply_dropout() {
#pragma unroll
    for (uint32_t& pair : values.words) pair &= ~spread_signs(pair);
  }

 private:
  // to[i] = function(to[i], with[i], i)
  template <class Element, class Function>
  static FT_DEVICE void combine(Accumulator<kColumns>& to, const Fragments<Element, kColumns>& with,
                                Function function) {
#pragma unroll
    for (int i = 0; i < to.kCount; i += 2) {
      const float2 pair = unpack<Element>(with.words[i / 2]);
      to.values[i] = function(to.values[i], pair.x, i);
      to.values[i + 1] = function(to.values[i + 1], pair.y, i + 1);
    }
  }
};

}  // namespace ft::sm90
