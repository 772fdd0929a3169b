// Random draws and dropout.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/philox.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

inline constexpr int64_t kDrawPiece = 1024;

// The words of the piece that starts at `begin`: `count` of them, and more to end a vector.
inline void draw_words(uint32_t* words, RandomState state, int64_t begin, int64_t count) {
  for (int64_t i = 0; i < count; i += 4 * kGroupsAtOnce) {
    philox_groups(words + i, state, uint64_t(begin + i) / 4);
  }
}

inline void run(Context&, const NextRandomState& next) {
  *next.state = *next.generator;
  next.generator->advance();
}

inline void run(Context& context, const Random& random) {
  const int64_t cycles = random.kind == RandomKind::Normal ? 32 : 2;
  for_each_piece(context, random.count, kDrawPiece, cycles, [&](int64_t begin, int64_t count) {
    alignas(64) uint32_t words[kDrawPiece];
    draw_words(words, *random.state, begin, count);
    if (random.kind == RandomKind::Integer) {
      int32_t* const out = static_cast<int32_t*>(random.out.data) + begin;
      for (int64_t i = 0; i < count; ++i) out[i] = integer(words[i], random.low, random.range);
      return;
    }
    alignas(64) float values[kDrawPiece];
    if (random.kind == RandomKind::Uniform) {
      for (int64_t i = 0; i < count; ++i) values[i] = uniform(words[i], random.uniform_bits);
    } else {
      for (int64_t i = 0; i < count; i += 4) {
        const RandomWords group{{words[i], words[i + 1], words[i + 2], words[i + 3]}};
        FT_UNROLL
        for (int lane = 0; lane < 4; ++lane) values[i + lane] = normal(group, lane);
      }
    }
    commit(random.out, begin, count, values);
  });
}

inline void run(Context& context, const Dropout& dropout) {
  for_each_piece(context, dropout.count, kDrawPiece, 2, [&](int64_t begin, int64_t count) {
    alignas(64) uint32_t words[kDrawPiece];
    alignas(64) float buffer[kDrawPiece];
    draw_words(words, *dropout.state, begin, count);
    const float* const x = stage(dropout.x, begin, count, buffer);
    float* const out = destination(dropout.out, begin, buffer);
    const uint32_t threshold = dropout.threshold;
    const float scale = dropout.scale;
    FT_INDEPENDENT
    for (int64_t i = 0; i < count; ++i) {
      // A mask, since a choice invites a branch that no predictor can learn.
      const uint32_t keep = -uint32_t(words[i] >= threshold);
      out[i] = bit_cast<float>(bit_cast<uint32_t>(x[i] * scale) & keep);
    }
    commit(dropout.out, begin, count, out);
  });
}

}  // namespace ft::cpu::FT_ISA
