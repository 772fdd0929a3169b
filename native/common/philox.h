// Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) and the draws built on it. A draw depends
// on the seed, the call's offset and the element's position alone, so all backends agree.
#pragma once

#include "common/portable.h"

namespace ft {

// An int32 tensor of four elements in device memory. Each random op takes one offset.
struct RandomState {
  uint32_t seed[2], offset[2];  // Low word first.

  FT_INLINE void advance() { offset[1] += ++offset[0] == 0; }
};

struct RandomWords {
  uint32_t word[4];
};

// The random bits of elements 4 * group to 4 * group + 3.
FT_INLINE RandomWords philox(const RandomState& state, uint64_t group) {
  uint32_t a = uint32_t(group), b = uint32_t(group >> 32), c = state.offset[0], d = state.offset[1];
  uint32_t low_key = state.seed[0], high_key = state.seed[1];
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t(0xD2511F53u) * a, second = uint64_t(0xCD9E8D57u) * c;
    a = uint32_t(second >> 32) ^ b ^ low_key;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ high_key;
    d = uint32_t(first);
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// In [0, 1), on a grid of 2^-bits. With the dtype's own precision, rounding cannot reach 1.
FT_INLINE float uniform(uint32_t word, int bits = 24) {
  return float(int32_t(word >> (32 - bits))) / float(1 << bits);
}

// Box-Muller: lanes 0 and 1 share one pair of words, lanes 2 and 3 the other.
FT_INLINE float normal(const RandomWords& words, int lane) {
  const float radius = sqrtf(-2.f * logf(1.f - uniform(words.word[lane & 2])));
  const float angle = 6.283185307179586f * uniform(words.word[lane | 1]);
  return radius * (lane & 1 ? sinf(angle) : cosf(angle));
}

// In [low, low + range), for a range of at most 2^32.
FT_INLINE int32_t integer(uint32_t word, int32_t low, uint64_t range) {
  return int32_t(uint32_t(low) + uint32_t(word * range >> 32));
}

}  // namespace ft
