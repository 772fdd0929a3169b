#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

// Softmax over rows that arrive a tile at a time, in base 2, for weights that are stored as T.
//
// Weights are taken against a reference that follows the row's maximum only when that has gained
// kSlack on it. Most tiles then need no maximum, no shuffle and no rescaling of earlier sums.
template <class T>
class OnlineSoftmax {
 public:
  // A new maximum gets the weight 2^kLift, and no weight passes 2^(kLift + kSlack). Float8 has only
  // the range from 2^-9 to 448.
  static constexpr float kLift = sizeof(T) == 1 ? 6.f : 0.f, kSlack = sizeof(T) == 1 ? 2.8f : 8.f;

  // A score counts `scale` times. `sink` is one more score in each row, or -infinity; a quad's
  // lanes each hold a quarter of its weight.
  FT_DEVICE OnlineSoftmax(float scale, float sink) : scale_(scale) {
    // Finite, or a row that has seen no key yet would get -inf - -inf.
    const float reference = fmaxf(sink, -0x1.fffffep127f), share = sink == -kInfinity ? 0.f : 0.25f;
    reference_ = {{reference, reference}}, sum_ = {{share, share}};
  }

  // Whether a row of this warp may need `follow`, or `anyway`. Hopper has a maximum of three
  // integers, but not of three floats; as integers, floats still compare rightly with a positive
  // one.
  template <int kColumns>
  FT_DEVICE bool lags(const Accumulator<kColumns>& scores, bool anyway) const {
    bool passed = anyway;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto bits = [&](int i) { return __float_as_int(scores.values[i + 2 * half]); };
      int peak = max(bits(0), bits(1));
#pragma unroll
      for (int i = 4; i < scores.kCount; i += 4) peak = max(max(peak, bits(i)), bits(i + 1));
      passed |= limit_.half[half] <= 0.f || peak > __float_as_int(limit_.half[half]);
    }
    return __any_sync(~0u, passed);
  }

  // Moves the references that must move. Returns the factors that bring earlier sums up to date.
  template <int kColumns>
  FT_DEVICE RowPair follow(Accumulator<kColumns>& scores) {
    // Two chains to a row, since each step of one waits for the last.
    float peaks[2][2] = {{scores.values[0], scores.values[1]},
                         {scores.values[2], scores.values[3]}};
    scores.each([&](float score, int half, int column) {
      if (column >= 8) peaks[half][column % 2] = fmaxf(peaks[half][column % 2], score);
    });

    const float slack = __fdividef(kSlack, scale_);
    RowPair decay;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(peaks[half][0], peaks[half][1]);
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 1));
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 2));
      const float former = reference_.half[half];
      const bool moves = peak > limit_.half[half];
      reference_.half[half] = fmaxf(moves ? fmaf(peak, scale_, -kLift) : former, former);
      limit_.half[half] = moves ? peak + slack : limit_.half[half];
      decay.half[half] = exp2_approx(former - reference_.half[half]);
      sum_.half[half] *= decay.half[half];
    }
    return decay;
  }

  // Turns scores into weights, not yet normalised.
  template <int kColumns>
  FT_DEVICE void absorb(Accumulator<kColumns>& scores) {
    scores.each([&](float& score, int half, int) {
      score = exp2_approx(fmaf(score, scale_, -reference_.half[half]));
      sum_.half[half] += score;
    });
  }

  // 0, but not known to be until the sums are: what uses it comes after all of `absorb`. A sum is
  // never negative, and neither is the NaN that an addition makes.
  FT_DEVICE uint32_t zero_when_summed() const {
    return (__float_as_uint(sum_.half[0]) | __float_as_uint(sum_.half[1])) >> 31;
  }

  struct Totals {
    RowPair normaliser, lse;
  };

  // Each lane has summed its own columns; the quad's sums meet only here.
  FT_DEVICE Totals totals(float gain) const {
    Totals totals;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = sum_.half[half];
      sum += gpu::shuffle_xor(sum, 1);
      sum += gpu::shuffle_xor(sum, 2);
      totals.normaliser.half[half] = sum == 0.f ? 0.f : __fdividef(gain, sum);
      totals.lse.half[half] = (reference_.half[half] + __log2f(sum)) * kLn2;
    }
    return totals;
  }

 private:
  float scale_;
  RowPair reference_, sum_;
  RowPair limit_{{-kInfinity, -kInfinity}};  // The score, unscaled, that the reference lasts up to.
};

// `lse` as the backward pass subtracts it. A row that saw no key gets weights of 0, not NaN.
FT_DEVICE float lse_in_base_2(float lse) { return lse == -kInfinity ? kInfinity : lse * kLog2E; }

// Nothing flows back through such a row, not even a NaN.
FT_DEVICE float delta_of_row(float lse_base_2, float softmax_d) {
  return lse_base_2 == kInfinity ? 0.f : softmax_d;
}

}  // namespace ft::sm90
