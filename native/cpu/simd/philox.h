// `philox` of common/philox.h, for a vector of groups at once. Compilers vectorise that form badly,
// as they repack its 64-bit products into 32-bit lanes after every round.
#pragma once

#include "common/philox.h"
#include "cpu/simd/vector.h"

namespace ft::cpu::FT_ISA {

// One word of each group, in the low half of a lane. The high half may hold anything.
using WideWords = uint64_t __attribute__((vector_size(4 * kLanes)));

inline constexpr int kGroupsAtOnce = kLanes / 2;
inline constexpr uint64_t kLowHalf = 0xFFFFFFFF;

FT_INLINE WideWords multiply_low_halves(WideWords x, uint32_t factor) {
  const WideWords factors = WideWords{} + factor;
#if defined(__AVX512F__)
  return WideWords(_mm512_maskz_mul_epu32(0xFF, __m512i(x), __m512i(factors)));
#elif defined(__AVX2__)
  return WideWords(_mm256_mul_epu32(__m256i(x), __m256i(factors)));
#elif defined(__SSE2__)
  return WideWords(_mm_mul_epu32(__m128i(x), __m128i(factors)));
#else
  return (x & kLowHalf) * factors;
#endif
}

// Takes pairs of lanes from `a` and `b` in turn, starting at lane `kFirst` of each.
template <int kFirst, int... kLane>
FT_INLINE Floats zip_pairs(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirst + kLane / 4 * 2 + kLane % 2 + (kLane & 2 ? kLanes : 0))...>(a, b);
}

// 0, 1, 2... Seen as wide lanes, the lane numbers have twice that in their low halves.
FT_INLINE WideWords group_numbers() { return (WideWords(lane_numbers()) & kLowHalf) / 2; }

FT_INLINE WideWords join_words(WideWords low, WideWords high) {
  return (low & kLowHalf) | high << 32;
}

struct WideDraw {
  WideWords word[4];
};

FT_INLINE WideDraw philox_lanes(const RandomState& state, WideWords groups) {
  WideWords a = groups, b = groups >> 32;
  WideWords c = WideWords{} + state.offset[0], d = WideWords{} + state.offset[1];
  uint32_t low_key = state.seed[0], high_key = state.seed[1];
  FT_UNROLL
  for (int round = 0; round < 10; ++round) {
    const WideWords first = multiply_low_halves(a, 0xD2511F53u);
    const WideWords second = multiply_low_halves(c, 0xCD9E8D57u);
    a = (second >> 32) ^ b ^ low_key;
    b = second;
    c = (first >> 32) ^ d ^ high_key;
    d = first;
    low_key += 0x9E3779B9u;
    high_key += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Writes the four words of each of kGroupsAtOnce groups, from `first_group` on.
FT_INLINE void philox_groups(uint32_t* words, const RandomState& state, uint64_t first_group) {
  const WideDraw draw = philox_lanes(state, group_numbers() + first_group);
  const Floats front = Floats(join_words(draw.word[0], draw.word[1]));
  const Floats back = Floats(join_words(draw.word[2], draw.word[3]));
  const Floats early = zip_pairs<0>(front, back, LaneIndices{});
  const Floats late = zip_pairs<kLanes / 2>(front, back, LaneIndices{});
  __builtin_memcpy(words, &early, sizeof(early));
  __builtin_memcpy(words + kLanes, &late, sizeof(late));
}

}  // namespace ft::cpu::FT_ISA
