// Drawing classes, with a thread for each row.
#pragma once

#include "common/sampling.h"
#include "cpu/kernels/team.h"

namespace ft::cpu::FT_ISA {

// The Team of common/sampling.h.
struct SamplingThread {
  const float* logits;
  int32_t classes;
  uint64_t bins[sampling::kBins];

  template <class Visitor>
  void each(float floor, Visitor visit) const {
    for (int32_t index = 0; index < classes; ++index) {
      if (!(logits[index] < floor)) visit(index, logits[index]);
    }
  }

  template <class Visitor>
  void each_from(int32_t first, int32_t step, Visitor visit) const {
    for (int32_t index = first; index < classes; index += step) visit(index, logits[index]);
  }

  sampling::Best best(sampling::Best own) const { return own; }
  void add(uint32_t bin, uint64_t amount) { bins[bin] += amount; }

  template <class TargetOf>
  sampling::Crossing cross(TargetOf target_of) {
    uint64_t total = 0;
    for (const uint64_t amount : bins) total += amount;
    sampling::Crossing at{0, target_of(total)};
    while (at.bin < sampling::kBins - 1 && bins[at.bin] < at.left) at.left -= bins[at.bin++];
    __builtin_memset(bins, 0, sizeof(bins));
    return at;
  }
};

inline void run(Context& context, const Sample& sample) {
  Team(context, sample.rows, 20 * sample.classes).for_each([&](int64_t row, int) {
    SamplingThread thread{sample.logits + row * sample.classes, int32_t(sample.classes), {}};
    sample.out[row] = sampling::draw(thread, sample.settings[row]);
  });
}

}  // namespace ft::cpu::FT_ISA
