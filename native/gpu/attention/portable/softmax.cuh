#pragma once

#include "gpu/attention/portable/variants.cuh"

namespace ft::portable {

// Softmax over a warp's rows, which arrive a tile at a time.
template <class Mma, int kRows, class Variant>
class OnlineSoftmax {
 public:
  using Rows = RowVector<Mma, kRows>;

  FT_DEVICE explicit OnlineSoftmax(const Variant& variant) : variant_(variant) {
    unrolled<Rows::kSize>([&](int row) { level_.at[row] = -kInfinity, sum_.at[row] = 0.f; });
  }

  // Turns scores into weights, not yet normalised. Returns the factor that brings what was summed
  // under the earlier maximum up to date.
  template <int kColumns>
  FT_DEVICE Rows absorb(Accumulator<Mma, kRows, kColumns>& scores) {
    Rows peak, decay, sum{};
    unrolled<Rows::kSize>([&](int row) { peak.at[row] = -kInfinity; });
    scores.each([&](float score, int row) { peak.at[row] = fmaxf(peak.at[row], score); });
    unrolled<Rows::kSize>([&](int row) {
      const float highest =
          Mma::across_row(peak.at[row], [](float a, float b) { return fmaxf(a, b); });
      const float level = fmaxf(level_.at[row], variant_.level(highest));
      decay.at[row] = ratio(level_.at[row], finite(level));
      level_.at[row] = level;
    });
    const auto baselines = variant_.rebase(scores, level_, [](int) { return 0.f; });
    scores.each([&](float& score, int row) {
      score = variant_.weight(score, baselines.at[row]);
      sum.at[row] += score;
    });
    unrolled<Rows::kSize>(
        [&](int row) { sum_.at[row] = fmaf(sum_.at[row], decay.at[row], sum.at[row]); });
    return decay;
  }

  struct Totals {
    Rows normaliser;
    RowVector<Mma, kRows, Lse> lse;
  };

  // Each lane has summed its own columns; a row's sums meet only here. No sink is one of -infinity.
  FT_DEVICE Totals totals(float sink) const {
    Totals totals;
    unrolled<Rows::kSize>([&](int row) {
      const float level = finite(fmaxf(level_.at[row], sink));
      const float decay = ratio(level_.at[row], level);
      const float keys = Mma::across_row(sum_.at[row], [](float a, float b) { return a + b; });
      const float sum = fmaf(keys, decay, ratio(sink, level));
      totals.normaliser.at[row] = keys == 0.f ? 0.f : __fdividef(decay, sum);
      totals.lse.at[row] = keys == 0.f ? Lse{sink, 0.f} : Lse::of(level, logf(sum));
    });
    return totals;
  }

 private:
  // A row that has seen no key yet would get -inf - -inf.
  static FT_DEVICE float finite(float level) { return level == -kInfinity ? 0.f : level; }

  static FT_DEVICE float ratio(float level, float origin) {
    return Mma::exp2((level - origin) * kLog2E);
  }

  const Variant& variant_;
  Rows level_, sum_;  // The greatest score so far, and the weights against it.
};

}  // namespace ft::portable
