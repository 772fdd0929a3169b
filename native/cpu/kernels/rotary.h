// Rotary position embedding, a head at a time.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

inline void run(Context& context, const Rotary& rotary) {
  const int64_t dims = rotary.dims, pairs = rotary.pairs;
  const Team team(context, rotary.heads(), dims + 100);
  const Scratch<float> buffers(context, dims, team.size());
  team.for_each([&](int64_t head, int member) {
    int64_t x = 0, out = 0, angle = 0;
    for (int dim = 2; dim >= 0; head /= rotary.sizes[dim--]) {
      const int64_t at = head % rotary.sizes[dim];
      x += at * rotary.x.strides[dim], out += at * rotary.out.strides[dim];
      angle += at * rotary.angle_strides[dim];
    }
    float* const values = destination(rotary.out, out, buffers.get(member));
    __builtin_memmove(values, stage(rotary.x, x, dims, values), dims * sizeof(float));
    const float *const cos = rotary.cos + angle, *const sin = rotary.sin + angle;
    if (rotary.interleaved) {
      for (int64_t i = 0; i < pairs; ++i)
        rotary.turn(values[2 * i], values[2 * i + 1], cos[i], sin[i] * rotary.direction);
    } else {
      FT_INDEPENDENT
      for (int64_t i = 0; i < pairs; ++i)
        rotary.turn(values[i], values[pairs + i], cos[i], sin[i] * rotary.direction);
    }
    commit(rotary.out, out, dims, values);
  });
}

}  // namespace ft::cpu::FT_ISA
