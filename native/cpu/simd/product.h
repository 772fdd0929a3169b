// The register kernel under every matrix product, in matmul and in attention.
#pragma once

#include "cpu/simd/staging.h"

namespace ft::cpu::FT_ISA {

// A patch of sums, one row of the right operand and one broadcast must all fit in registers.
inline constexpr int kPatchRows = 6;
inline constexpr int kPatchVectors = kRegisters / 8;
inline constexpr int kPatchColumns = kPatchVectors * kLanes;

// The left operand is read one float at a time, so it may have any strides.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;
};

FT_INLINE Scalars as_is(Tile<float> tile) { return {tile.data, tile.stride, 1}; }
FT_INLINE Scalars transposed(Tile<float> tile) { return {tile.data, 1, tile.stride}; }

// out[rows, columns] = left[rows, depth] * right[depth, columns] + addend. The rows of the three
// tiles must have room for a whole number of vectors.
struct Product {
  Tile<float> out;
  Scalars left;
  Tile<float> right;
  Tile<float> addend;  // Nothing, `out` itself, or with a stride of 0 a bias.
  int64_t rows, columns, depth;
};

inline constexpr Tile<float> kNoAddend{nullptr, 0};

template <int kRows, int kVectors>
void multiply_patch(const Product& product, int64_t row, int64_t column) {
  const int64_t row_stride = product.left.row_stride;
  const float* left = product.left.data + row * row_stride;
  const float* right = product.right.data + column;
  // The addend comes last, so that a long chain of products is summed in blocks, with less error.
  Floats sums[kRows][kVectors] = {};
  for (int64_t step = 0; step < product.depth; ++step) {
    Floats across[kVectors];
    FT_UNROLL
    for (int v = 0; v < kVectors; ++v) across[v] = load(right + v * kLanes);
    FT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(left[r * row_stride]);
      FT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * across[v];
    }
    left += product.left.depth_stride;
    right += product.right.stride;
  }
  if (product.addend.data) {
    const Tile<float> addend = product.addend.from(row, column);
    FT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += load(addend[r] + v * kLanes);
    }
  }
  const Tile<float> out = product.out.from(row, column);
  FT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FT_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out[r] + v * kLanes, sums[r][v]);
  }
}

// Edges get smaller patches of their own, and not padding.
template <int... kShape>
FT_INLINE auto patch_kernel(int64_t rows, int64_t vectors, std::integer_sequence<int, kShape...>) {
  static constexpr void (*kKernels[])(const Product&, int64_t, int64_t) = {
      multiply_patch<kShape / kPatchVectors + 1, kShape % kPatchVectors + 1>...};
  return kKernels[(rows - 1) * kPatchVectors + vectors - 1];
}

__attribute__((noinline)) inline void multiply(const Product& product) {
  constexpr auto kShapes = std::make_integer_sequence<int, kPatchRows * kPatchVectors>{};
  for (int64_t column = 0; column < product.columns; column += kPatchColumns) {
    const int64_t vectors =
        ceil_div(lesser<int64_t>(product.columns - column, kPatchColumns), kLanes);
    for (int64_t row = 0; row < product.rows; row += kPatchRows) {
      const int64_t rows = lesser<int64_t>(product.rows - row, kPatchRows);
      patch_kernel(rows, vectors, kShapes)(product, row, column);
    }
  }
}

}  // namespace ft::cpu::FT_ISA
