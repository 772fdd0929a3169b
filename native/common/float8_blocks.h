// Matrices in float8 for training, with a scale for every 128 terms of a product's sums.
#pragma once

#include "common/dtype.h"
#include "common/float8.h"

namespace ft {

// A dense [lines, length], both multiples of kPadding. An element stands for its code times its
// block's scale. Scales are powers of two, so bfloat16 holds that number exactly.
struct Float8Blocks {
  static constexpr int kSize = 128, kPadding = 16;

  Float8* codes;
  float* scales;
  int64_t lines, length;
  // A block is kSize elements of one line, and `scales` is [blocks, lines]. Or it is a square of
  // kSize lines, and `scales` is [squares down, blocks], with zeros up to a multiple of 4 blocks.
  bool has_squares;

  FT_INLINE int64_t blocks() const { return ceil_div(length, kSize); }
  FT_INLINE int64_t padded_blocks() const { return has_squares ? round_up(blocks(), 4) : blocks(); }
  FT_INLINE int64_t count_scales() const {
    return padded_blocks() * (has_squares ? ceil_div(lines, kSize) : lines);
  }

  FT_INLINE Float8& code(int64_t line, int64_t place) const { return codes[line * length + place]; }
  FT_INLINE float& scale(int64_t line, int64_t place) const {
    return scales[has_squares ? line / kSize * padded_blocks() + place / kSize
                              : place / kSize * lines + line];
  }

  // For the block that starts there. The last also writes the padding after it.
  FT_INLINE void set_scale(int64_t line, int64_t place, float value) const {
    float* const own = &scale(line, place);
    *own = value;
    if (place + kSize < length) return;
    for (int64_t i = padded_blocks() - blocks(); i > 0; --i) own[i] = 0;
  }
};

// Magnitudes in this form have the order of their numbers, with NaN above them all.
FT_INLINE uint32_t magnitude_of(float x) { return bit_cast<uint32_t>(x) & 0x7FFFFFFFu; }

// The least normal power of two that brings a magnitude within 448, which is 1.75 * 2^8. No code
// is infinite, so a block that holds an infinity or NaN gets NaN.
FT_INLINE float float8_scale(uint32_t magnitude) {
  const int32_t exponent = int32_t((magnitude + 0x1FFFFFu) >> 23) - 8;
  return bit_cast<float>(magnitude >= 0x7F800000u ? 0x7FC00000u
                                                  : uint32_t(greater(exponent, 1)) << 23);
}

// Rounds the dense floating `x`, padded with zeros, into `by_row`, and its transpose into
// `by_column`. Either may have no codes.
struct ToFloat8Blocks {
  Array x;
  int64_t rows, columns;
  Float8Blocks by_row, by_column;
};

// out[m, n] = the first m lines of `a` * the transpose of the first n of `b` + bias[n]. `out` is
// dense, and bfloat16 like the bias or else float32 with none. The lines are not empty, and
// just one of the two has squares, which is the library's fastest form.
struct Float8Matmul {
  Float8Blocks a, b;
  Array bias, out;
  int64_t m, n;
};

}  // namespace ft
