// The pointwise half of the backward pass, for all three of its kernels: P again from the scores,
// and dS = P (dP - delta). P waits for dP in 16 bits, which frees the registers of its float form
// early.
#pragma once

#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/softmax.cuh"

namespace ft::sm90 {

// Each query's Baseline and delta, for a tile of the pass over keys. A padding row is like one that
// saw no key.
template <int kQueries>
struct alignas(16) RowStatistics {
  float origins[kQueries], offsets[kQueries], deltas[kQueries];
  int has_origins;

  FT_DEVICE bool is_far() const { return has_origins; }
  FT_DEVICE ByColumn origin() const { return {origins}; }
  FT_DEVICE ByColumn offset() const { return {offsets}; }
  FT_DEVICE ByColumn delta() const { return {deltas}; }
};

// The same for a thread's two rows, in the pass over queries.
struct OwnStatistics {
  ByRow origins, offsets, deltas;

  FT_DEVICE bool is_far() const { return true; }  // Wherever any row of the warp is.
  FT_DEVICE ByRow origin() const { return origins; }
  FT_DEVICE ByRow offset() const { return offsets; }
  FT_DEVICE ByRow delta() const { return deltas; }
};

// Whether dP starts only after `modify`, which the general variant's options have no room beside.
template <class Variant, int kHeldFloats>
inline constexpr bool kDefersDp = Variant::kAddsTerms && !Variant::kGenerated && kHeldFloats >= 128;

template <class T, Axis kDown, int kColumns, class Variant>
struct Weights {
  using Job = typename Variant::Job;
  static constexpr bool kHasSlopes = Variant::kHasSlopes;

  Fragments<T, kColumns> values;  // Negated where dropped, until `apply_dropout`.
  Fragments<typename Variant::Slope, kColumns> slopes;  // Of each score by its product.

  // From products to scores, less their rows' origins. Most plain tiles cost one branch.
  template <class Visit, class Statistics>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Variant& variant, const Job& job,
                        Patch patch, Visit& visit, const Statistics& rows, bool any_far) {
    if constexpr (!Variant::kGeneral) {
      if (__builtin_expect(!any_far & variant.template leaves<kDown, kColumns>(patch), 1)) return;
    }
    if constexpr (kHasSlopes) {
      variant.template modify<kDown>(scores, slopes, job, patch, visit);
    } else {
      variant.template modify<kDown>(scores, job, patch, visit);
    }
    if (__builtin_expect(any_far && rows.is_far(), 0))
      rebase(scores, variant.score_scale(job), rows.origin());
  }

  // From scores to weights.
  template <class Visit, class Statistics>
  FT_DEVICE void recompute(Accumulator<kColumns>& scores, const Variant& variant, const Job& job,
                           Patch patch, const Visit& visit, const Statistics& rows) {
    const FoldedScale scale = variant.score_scale(job);
    scores.each([&](float& score, int half, int column) {
      score = exp2_approx(scale.exponent(score, rows.offset()(half, column)));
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
