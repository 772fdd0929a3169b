#pragma once

#include "common/portable.h"

namespace ft {

struct AdamSettings {
  // 1 - beta, rounded after the subtraction: 1 - 0.999f is off in its fifth digit.
  float mean_gain, square_gain;
  float epsilon, weight_decay;
  bool decoupled;  // AdamW: the decay shrinks the weight and stays out of the moments.
};

// One step's update, with everything that a tensor's elements share worked out once.
class AdamUpdate {
 public:
  FT_INLINE AdamUpdate(const AdamSettings& settings, float rate, int32_t step)
      : settings_(settings),
        step_size_(rate / correction(settings.mean_gain, step)),
        square_scale_(1.f / sqrtf(correction(settings.square_gain, step))),
        shrink_(settings.decoupled ? 1.f - rate * settings.weight_decay : 1.f),
        pull_(settings.decoupled ? 0.f : settings.weight_decay) {}

  FT_INLINE void operator()(float& weight, float grad, float& mean, float& square) const {
    grad += pull_ * weight;
    mean += settings_.mean_gain * (grad - mean);
    // The gain comes first, since the square alone overflows from 2e19 on. A second moment that has
    // overflowed must stay infinite, and not become Infinity - Infinity.
    square += settings_.square_gain * grad * grad -
              settings_.square_gain * (square < kLargest ? square : kLargest);
    weight =
        weight * shrink_ - step_size_ * mean / (sqrtf(square) * square_scale_ + settings_.epsilon);
  }

 private:
  static constexpr float kLargest = 0x1.fffffep127f;

  // 1 - beta^step, without the cancellation.
  static FT_INLINE float correction(float gain, int32_t step) {
    return -expm1f(float(step) * log1pf(-gain));
  }

  AdamSettings settings_;
  float step_size_, square_scale_, shrink_, pull_;
};

}  // namespace ft
