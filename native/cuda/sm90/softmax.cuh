#pragma once

#include "cuda/sm90/tiles.cuh"
#include "gpu/attention/folded_scale.cuh"

namespace ft::sm90 {

using gpu::Baseline;
using gpu::FoldedScale;

// A query's statistic for a thread's element: by its row, or in a transposed tile by its column.
struct ByRow : RowPair {
  FT_DEVICE float operator()(int which_half, int) const { return half[which_half]; }
  FT_DEVICE bool is_set_in_warp() const {
    return __any_sync(~0u, half[0] != 0.f || half[1] != 0.f);
  }
};

struct ByColumn {
  const float* values;

  FT_DEVICE float operator()(int, int column) const {
    const float2 pair = reinterpret_cast<const float2*>(values + thread_column())[column / 2];
    return column % 2 ? pair.y : pair.x;
  }
};

// Takes `origin(half, column)` from each score.
template <int kColumns, class Origin>
FT_DEVICE void rebase(Accumulator<kColumns>& scores, FoldedScale scale, Origin origin) {
  const auto rebased = scale.rebaser();
  scores.each(
      [&](float& score, int half, int column) { score = rebased(score, origin(half, column)); });
}

// Softmax over rows that arrive a tile at a time, in base 2, for weights that are stored as T.
//
// Weights are taken against a reference that follows the row's maximum only when that has gained
// kSlack on it. Most tiles then need no maximum, no shuffle and no rescaling of earlier sums.
template <class T>
class OnlineSoftmax {
 public:
  // A new maximum gets the weight 2^kLift, and no weight passes 2^(kLift + kSlack). Float8 has only
  // the range from 2^-9 to 448.
  static constexpr int kLift = sizeof(T) == 1 ? 6 : 0;
  static constexpr float kSlack = sizeof(T) == 1 ? 2.8f : 8.f;

  // `sink` is one more score in each row, or -infinity; a quad's lanes each hold a quarter of its
  // weight.
  FT_DEVICE OnlineSoftmax(FoldedScale scale, float sink) : scale_(scale) {
    const float share = sink == -kInfinity ? 0.f : 0.25f * (1 << kLift);
    reference_ = {{sink, sink}}, sum_ = {{share, share}};
  }

  // Whether a row of this warp may need `follow`, or `anyway`. Hopper has a maximum of three
  // integers, but not of three floats. As integers, floats compare rightly with a positive one;
  // with a negative one they compare the wrong way round, if unsigned.
  template <int kColumns>
  FT_DEVICE bool lags(const Accumulator<kColumns>& scores, bool anyway) const {
    bool passed = anyway, is_unsure = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int limit = __float_as_int(limit_.half[half]);
      const int peak = across_row<int>(scores, half, [](int a, int b) { return max(a, b); });
      passed |= limit >= 0 && peak > limit, is_unsure |= limit < 0;
    }
    if (!__any_sync(~0u, passed || is_unsure)) return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t limit = __float_as_uint(limit_.half[half]);
      const uint32_t peak =
          across_row<uint32_t>(scores, half, [](uint32_t a, uint32_t b) { return min(a, b); });
      passed |= int(limit) < 0 && peak < limit;
    }
    return __any_sync(~0u, passed);
  }

  // Moves the references that must move, and rebases the rows that are far from 0, which therefore
  // always lag. Returns the factors that bring earlier sums up to date.
  template <int kColumns>
  FT_DEVICE RowPair follow(Accumulator<kColumns>& scores) {
    // Two chains to a row, since each step of one waits for the last.
    float peaks[2][2] = {{scores.values[0], scores.values[1]},
                         {scores.values[2], scores.values[3]}};
    scores.each([&](float score, int half, int column) {
      if (column >= 8) peaks[half][column % 2] = fmaxf(peaks[half][column % 2], score);
    });

    const float slack = __fdividef(kSlack, scale_.base_2);
    RowPair decay;
    ByRow origin;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(peaks[half][0], peaks[half][1]);
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 1));
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 2));
      const float former = reference_.half[half];
      const bool moves = peak > limit_.half[half];
      const float reference = moves ? fmaxf(scale_.score(peak), former) : former;
      const Baseline baseline = FoldedScale::baseline({reference, 0.f});
      if (moves) limit_.half[half] = baseline.origin == 0.f ? peak + slack : -kInfinity;
      reference_.half[half] = reference;
      origin.half[half] = baseline.origin;
      offset_.half[half] = baseline.offset + kLift;
      decay.half[half] = reference == former ? 1.f : exp2_approx((former - reference) * kLog2E);
      sum_.half[half] *= decay.half[half];
    }
    if (__builtin_expect(origin.is_set_in_warp(), 0)) rebase(scores, scale_, origin);
    return decay;
  }

  // Turns scores into weights, not yet normalised.
  template <int kColumns>
  FT_DEVICE void absorb(Accumulator<kColumns>& scores) {
    scores.each([&](float& score, int half, int) {
      score = exp2_approx(scale_.exponent(score, offset_.half[half]));
      sum_.half[half] += score;
    });
  }

  // 0, but not known to be until the sums are: what uses it comes after all of `absorb`. A sum is
  // never negative, and neither is the NaN that an addition makes.
  FT_DEVICE uint32_t zero_when_summed() const {
    return (__float_as_uint(sum_.half[0]) | __float_as_uint(sum_.half[1])) >> 31;
  }

  // Each lane has summed its own columns; the quad's sums meet only here. Returns the factors that
  // normalise the rows, times `gain`.
  FT_DEVICE RowPair conclude(float gain) {
    RowPair normaliser;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float& sum = sum_.half[half];
      sum += gpu::shuffle_xor(sum, 1);
      sum += gpu::shuffle_xor(sum, 2);
      normaliser.half[half] = sum == 0.f ? 0.f : __fdividef(gain, sum);
    }
    return normaliser;
  }

  // After that. The sum is of weights against the reference, and has the lift.
  FT_DEVICE float reference(int half) const { return reference_.half[half]; }
  FT_DEVICE float sum(int half) const { return sum_.half[half]; }

  FT_DEVICE Lse lse(bool second_half) const {
    const auto pick = [&](RowPair pair) { return second_half ? pair.half[1] : pair.half[0]; };
    return Lse::of(pick(reference_), (__log2f(pick(sum_)) - kLift) * kLn2);
  }

 private:
  // Combines the bits of the thread's scores in one row.
  template <class Bits, int kColumns, class Combine>
  static FT_DEVICE Bits across_row(const Accumulator<kColumns>& scores, int half, Combine combine) {
    const auto bits = [&](int i) { return Bits(__float_as_uint(scores.values[i + 2 * half])); };
    Bits all = combine(bits(0), bits(1));
#pragma unroll
    for (int i = 4; i < scores.kCount; i += 4) all = combine(combine(all, bits(i)), bits(i + 1));
    return all;
  }

  FoldedScale scale_;
  RowPair reference_, sum_;
  RowPair offset_{{-kInfinity, -kInfinity}};  // Of the reference's Baseline, with the lift.
  RowPair limit_{{-kInfinity, -kInfinity}};  // The score, unscaled, that the reference lasts up to.
};

// Nothing flows back through a row that saw no key, not even a NaN.
FT_DEVICE float delta_of_row(Lse lse, float softmax_d) {
  return lse.rounded == -kInfinity ? 0.f : softmax_d;
}

}  // namespace ft::sm90
