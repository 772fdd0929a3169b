#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

// Softmax over rows that arrive a tile at a time, in base 2.
class OnlineSoftmax {
 public:
  // `sink` is one more score in each row, or -infinity. A quad's lanes each hold a quarter of its
  // weight.
  FT_DEVICE explicit OnlineSoftmax(float sink) : maximum_{{sink, sink}} {}

  // Turns scores into weights, not yet normalised. Returns the factor that brings what was summed
  // under the earlier maximum up to date.
  template <int kColumns>
  FT_DEVICE RowPair absorb(Accumulator<kColumns>& scores, float scale) {
    // Two chains to a row, since each step of one waits for the last.
    float peaks[2][2] = {{scores.values[0], scores.values[1]},
                         {scores.values[2], scores.values[3]}};
    scores.each([&](float score, int half, int column) {
      if (column >= 8) peaks[half][column % 2] = fmaxf(peaks[half][column % 2], score);
    });

    RowPair decay, shift;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(peaks[half][0], peaks[half][1]);
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 1));
      peak = fmaxf(peak, gpu::shuffle_xor(peak, 2));
      peak = fmaxf(peak * scale, maximum_.half[half]);
      // A row that has seen no key yet would get -inf - -inf.
      shift.half[half] = peak == -kInfinity ? 0.f : peak;
      decay.half[half] = exp2_approx(maximum_.half[half] - shift.half[half]);
      maximum_.half[half] = peak;
      sum_.half[half] *= decay.half[half];
    }
    scores.each([&](float& score, int half, int) {
      score = exp2_approx(fmaf(score, scale, -shift.half[half]));
      sum_.half[half] += score;
    });
    return decay;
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
      totals.lse.half[half] = (maximum_.half[half] + __log2f(sum)) * kLn2;
    }
    return totals;
  }

 private:
  RowPair maximum_, sum_{{0.25f, 0.25f}};
};

// `lse` as the backward pass subtracts it. A row that saw no key gets weights of 0, not NaN.
FT_DEVICE float lse_in_base_2(float lse) { return lse == -kInfinity ? kInfinity : lse * kLog2E; }

// Nothing flows back through such a row, not even a NaN.
FT_DEVICE float delta_of_row(float lse_base_2, float softmax_d) {
  return lse_base_2 == kInfinity ? 0.f : softmax_d;
}

}  // namespace ft::sm90
