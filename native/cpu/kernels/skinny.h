// Products of a few tokens with a weight, which wait on reading the weight. Its squares are
// transposed in registers and never stored, and each sum has the order that matmul.h gives it.
#pragma once

#include "cpu/kernels/team.h"
#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA::skinny {

inline constexpr int kMostTokens = 4;
// A sum is one chain of dependent additions, so a few vectors of them take turns.
inline constexpr int kChains = 2, kRows = kChains * kLanes;

// How many columns of kLanes rows one transposition gives. A pair of bfloat16 moves as one word.
template <class T>
inline constexpr int kStep = std::is_same_v<T, BFloat16> ? 2 * kLanes : kLanes;

// Calls `visit(i, that column of the rows)` for each of the kStep columns, in order.
template <class T, class Visitor>
FT_INLINE void for_each_column(const T* corner, int64_t pitch, const Visitor& visit) {
  constexpr bool kInPairs = kStep<T> > kLanes;
  Floats square[kLanes];
  FT_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if constexpr (kInPairs) {
      __builtin_memcpy(&square[row], corner + row * pitch, sizeof(Floats));
    } else {
      square[row] = load(corner + row * pitch);
    }
  }
  transpose(square);
  FT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (kInPairs) {
      visit(2 * i, Floats(Words(square[i]) << 16));
      visit(2 * i + 1, Floats(Words(square[i]) & 0xFFFF0000u));
    } else {
      visit(i, square[i]);
    }
  }
}

// Adds the products over `depth` columns to `totals`, [token, kRows]. It also asks the cache for as
// much of what lies `ahead`, since the processor's own prefetcher loses so many short rows.
template <class T, int kTokens>
void add_block(float* totals, Tile<float> x, const T* weight, int64_t pitch, int64_t depth,
               const T* ahead) {
  Floats sums[kChains][kTokens] = {};
  int64_t column = 0;
  for (; column + kStep<T> <= depth; column += kStep<T>) {
    for (size_t line = 0; line < kRows * kStep<T> * sizeof(T); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(ahead + column * kRows) + line, 0, 2);
    FT_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      for_each_column(weight + chain * kLanes * pitch + column, pitch, [&](int i, Floats across) {
        FT_UNROLL
        for (int t = 0; t < kTokens; ++t) sums[chain][t] += splat(x[t][column + i]) * across;
      });
    }
  }
  for (; column < depth; ++column) {
    float across[kRows];
    for (int row = 0; row < kRows; ++row)
      across[row] = convert<float>(weight[row * pitch + column]);
    FT_UNROLL
    for (int i = 0; i < kChains * kTokens; ++i) {
      const int chain = i / kTokens, t = i % kTokens;
      sums[chain][t] += splat(x[t][column]) * load(across + chain * kLanes);
    }
  }
  FT_UNROLL
  for (int i = 0; i < kChains * kTokens; ++i) {
    float* const total = totals + i % kTokens * kRows + i / kTokens * kLanes;
    store(total, sums[i / kTokens][i % kTokens] + load(total));
  }
}

template <class T>
void multiply_rows(const Matmul& matmul, Tile<float> x, int64_t first, int64_t depth) {
  static constexpr decltype(&add_block<T, 1>) kBlocks[kMostTokens] = {
      add_block<T, 1>, add_block<T, 2>, add_block<T, 3>, add_block<T, 4>};
  // The last rows step back to end with the weight.
  const int64_t row = lesser(first, matmul.n - kRows), pitch = matmul.b.strides[2];
  const T* const weight = static_cast<const T*>(matmul.b.data) + row * pitch;
  float totals[kMostTokens * kRows];
  fill(totals, kMostTokens * kRows, -0.f);  // Which changes no sum, not even a sum of -0.
  if (matmul.bias.data)
    read_block<float>({totals, kRows}, {advance(matmul.bias, row), 0, 1}, matmul.m, kRows);
  for (int64_t column = 0; column < matmul.k; column += depth) {
    kBlocks[matmul.m - 1](totals, x.from(0, column), weight + column, pitch,
                          lesser(depth, matmul.k - column), weight + (pitch + column) * kRows);
  }
  const int64_t skipped = first - row;
  write_block(Matrix{matmul.out, matmul.n, 1}.from(0, first), Tile<float>{totals + skipped, kRows},
              matmul.m, kRows - skipped);
}

inline bool takes(const Matmul& matmul) {
  return matmul.batch == 1 && matmul.m <= kMostTokens && matmul.n >= kRows && matmul.k > 0 &&
         matmul.b.strides[1] == 1 && !matmul.adds;
}

// Each `depth` columns are summed by themselves.
inline void multiply(Context& context, const Matmul& matmul, int64_t depth) {
  const Scratch<float> staged(context, matmul.m * matmul.k);
  const Tile<float> x{staged.get(), matmul.k};
  read_block(x, {matmul.a, matmul.a.strides[1], matmul.a.strides[2]}, matmul.m, matmul.k);
  const auto rows = matmul.b.dtype == DType::Float32   ? multiply_rows<float>
                    : matmul.b.dtype == DType::Float16 ? multiply_rows<Float16>
                                                       : multiply_rows<BFloat16>;
  Team(context, ceil_div(matmul.n, kRows), kRows * matmul.k / 2).for_each([&](int64_t item, int) {
    rows(matmul, x, item * kRows, depth);
  });
}

}  // namespace ft::cpu::FT_ISA::skinny
