// The CPU rounds to float8 as a GPU does, and multiplies the rounded numbers as floats.
#pragma once

#include "cpu/kernels/matmul.h"

namespace ft::cpu::FT_ISA {
namespace float8_blocks {

// `x` has `lines` rows of `length`, and `to` may have more of both.
inline void round_lines(Context& context, const Float8Blocks& to, const Matrix& x, int64_t lines,
                        int64_t length) {
  constexpr int64_t kSize = Float8Blocks::kSize;
  if (!to.codes) return;
  const int64_t blocks = to.blocks(), sharing = to.has_squares ? kSize : 1;
  const Team team(context, ceil_div(to.lines, kSize) * blocks, 8 * kSize * kSize);
  const Scratch<float> scratch(context, kSize * kSize, team.size());
  team.for_each([&](int64_t tile, int member) {
    const int64_t top = tile / blocks * kSize, left = tile % blocks * kSize;
    const int64_t height = lesser(kSize, to.lines - top), width = lesser(kSize, to.length - left);
    const Tile<float> values{scratch.get(member), kSize};
    fill(values.data, kSize * kSize, 0.f);
    read_block(values, x.from(top, left), lesser(kSize, lines - top), lesser(kSize, length - left));
    for (int64_t first = 0; first < height; first += sharing) {
      uint32_t peak = 0;
      for (int64_t i = 0; i < sharing * kSize; ++i)
        peak = greater(peak, magnitude_of(values[first][i]));
      const float scale = float8_scale(peak), factor = 1 / scale;
      to.set_scale(top + first, left, scale);
      for (int64_t line = first; line < lesser(first + sharing, height); ++line) {
        for (int64_t i = 0; i < width; ++i)
          to.code(top + line, left + i) = to_float8(values[line][i] * factor);
      }
    }
  });
}

inline Array widened(Context& context, const Float8Blocks& from, float* to) {
  Team(context, from.lines, 4 * from.length).for_each([&](int64_t line, int) {
    for (int64_t i = 0; i < from.length; ++i)
      to[line * from.length + i] = from_float8(from.code(line, i)) * from.scale(line, i);
  });
  return {to, DType::Float32};
}

}  // namespace float8_blocks

inline void run(Context& context, const ToFloat8Blocks& kernel) {
  const auto& [x, rows, columns, by_row, by_column] = kernel;
  float8_blocks::round_lines(context, by_row, {x, columns, 1}, rows, columns);
  float8_blocks::round_lines(context, by_column, {x, 1, columns}, columns, rows);
}

inline void run(Context& context, const Float8Matmul& kernel) {
  const auto& [a, b, bias, out, m, n] = kernel;
  const int64_t k = a.length;
  const Scratch<float> left(context, a.lines * k), right(context, b.lines * k);
  run(context, Matmul{{float8_blocks::widened(context, a, left.get()), {0, k, 1}},
                      {float8_blocks::widened(context, b, right.get()), {0, 1, k}},
                      bias,
                      out,
                      1,
                      m,
                      n,
                      k});
}

}  // namespace ft::cpu::FT_ISA
