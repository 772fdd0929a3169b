// Each thread takes whole blocks of the output and walks all of k for them. An element's additions
// are thus in one order, whatever the blocks, the threads or the other rows.
#pragma once

#include <cstring>

#include "cpu/kernels/skinny.h"
#include "cpu/kernels/team.h"
#include "cpu/simd/product.h"

namespace ft::cpu::FT_ISA {

class BlockedMatmul {
 public:
  BlockedMatmul(const Matmul& matmul, int threads)
      : matmul_(matmul),
        rows_(even_share(matmul.m, kMaxRows, kPatchRows)),
        columns_(even_share(matmul.n, kMaxColumns, kPatchColumns)),
        depth_(even_share(greater<int64_t>(matmul.k, 1), kMaxDepth, kLanes)) {
    // With few rows the time goes in reading a transposed b, whose rows are best taken end to end.
    if (matmul.m <= kMinRows && matmul.b.strides[1] == 1) columns_ = kPatchColumns;
    // Square blocks copy the least, so the longer side is the one to cut.
    while (threads > 1 && blocks() < kBlocksPerThread * threads && block_cycles() > kSmallBlock) {
      if (columns_ > kPatchColumns && columns_ >= rows_) {
        columns_ = round_up(columns_ / 2, kPatchColumns);
      } else if (rows_ > kMinRows) {
        rows_ = round_up(ceil_div(rows_, 2), kPatchRows);
      } else {
        break;
      }
    }
  }

  int64_t depth() const { return depth_; }
  int64_t blocks() const { return matmul_.batch * row_blocks() * column_blocks(); }

  int64_t block_cycles() const {
    constexpr int64_t kCopyCostInRows = 12;
    return (rows_ + kCopyCostInRows) * lesser(columns_, round_up(matmul_.n, kLanes)) *
           (matmul_.k + 1) / (2 * kLanes);
  }

  int64_t scratch_floats() const {
    return panel_floats() + columns_ + rows_ * columns_ + rows_ * skewed(depth_);
  }

  void compute(int64_t block, float* scratch) const {
    const int64_t column = block % column_blocks() * columns_;
    const int64_t row = block / column_blocks() % row_blocks() * rows_;
    const int64_t batch = block / column_blocks() / row_blocks();
    const int64_t rows = lesser(rows_, matmul_.m - row);
    const int64_t columns = lesser(columns_, matmul_.n - column);
    const Matrix a = matrix_of(matmul_.a, batch).from(row, 0);
    const Matrix b = matrix_of(matmul_.b, batch).from(0, column);
    const Matrix out = Matrix{matmul_.out, matmul_.n, 1}.from(batch * matmul_.m + row, column);

    float* const panel = scratch;
    float* const bias = panel + panel_floats();
    float* const spare_sums = bias + columns_;
    float* const spare_left = spare_sums + rows_ * columns_;

    const bool in_place = out.origin.dtype == DType::Float32 && columns % kLanes == 0;
    const Tile<float> sums = in_place ? floats_of(out) : Tile<float>{spare_sums, columns_};
    Tile<float> addend = kNoAddend;
    if (matmul_.bias.data) {
      addend = {bias, 0};
      read_padded(addend, {advance(matmul_.bias, column), 0, 1}, 1, columns);
    } else if (matmul_.adds) {
      addend = sums;
      if (!in_place) read_padded(sums, out, rows, columns);
    }
    int64_t step = 0;
    do {  // Once even when k is 0, to write the bias or zeros.
      const int64_t depth = lesser(depth_, matmul_.k - step);
      const Scalars left = as_is(pack_left(a.from(0, step), rows, depth, spare_left));
      for (int64_t first = 0; first < columns; first += kPatchColumns) {
        const int64_t width = lesser<int64_t>(kPatchColumns, columns - first);
        const Tile<float> right = pack_right(b.from(step, first), rows, depth, width, panel);
        multiply({sums.from(0, first), left, right, addend.data ? addend.from(0, first) : kNoAddend,
                  rows, width, depth});
      }
      addend = sums;
      step += depth;
    } while (step < matmul_.k);
    if (!in_place) write_block(out, sums, rows, columns);
  }

 private:
  // One packed panel of b stays near L1, while a block of a and the sums stay in L2.
  static constexpr int64_t kMaxRows = 264, kMaxColumns = 256, kMaxDepth = 256;
  static constexpr int64_t kMinRows = 8 * kPatchRows;
  static constexpr int64_t kBlocksPerThread = 2, kSmallBlock = 16384;

  // The size of the fewest equal parts that are at most `limit`, as a multiple of `unit`.
  static int64_t even_share(int64_t total, int64_t limit, int64_t unit) {
    return round_up(ceil_div(total, ceil_div(total, limit)), unit);
  }

  static Matrix matrix_of(const Strided<3>& x, int64_t batch) {
    return {advance(x, batch * x.strides[0]), x.strides[1], x.strides[2]};
  }

  static Tile<float> floats_of(const Matrix& matrix) {
    return {static_cast<float*>(matrix.origin.data), matrix.row_stride};
  }

  // An odd number of cache lines, so that a walk down a column uses every set of the cache.
  static int64_t skewed(int64_t length) { return round_up(length, 16) | 16; }

  // Dense rows of floats stream through the cache well enough as they are.
  static Tile<float> pack_left(const Matrix& a, int64_t rows, int64_t depth, float* buffer) {
    if (a.origin.dtype == DType::Float32 && a.column_stride == 1) return floats_of(a);
    const Tile<float> packed{buffer, skewed(depth)};
    read_block(packed, a, rows, depth);
    return packed;
  }

  static Tile<float> pack_right(const Matrix& b, int64_t rows, int64_t depth, int64_t width,
                                float* buffer) {
    const bool readable =
        b.origin.dtype == DType::Float32 && b.column_stride == 1 && width % kLanes == 0;
    if (readable && rows <= kPatchRows) return floats_of(b);  // It is read only once.
    const Tile<float> packed{buffer, round_up(width, kLanes)};
    read_padded(packed, b, depth, width);
    return packed;
  }

  int64_t row_blocks() const { return ceil_div(matmul_.m, rows_); }
  int64_t column_blocks() const { return ceil_div(matmul_.n, columns_); }
  int64_t panel_floats() const { return depth_ * kPatchColumns; }

  const Matmul& matmul_;
  int64_t rows_, columns_, depth_;  // Of a block.
};

inline void run(Context& context, const Matmul& matmul) {
  if (matmul.batch == 0 || matmul.m == 0 || matmul.n == 0) return;
  const BlockedMatmul blocked(matmul, context.threads());
  if (skinny::takes(matmul)) return skinny::multiply(context, matmul, blocked.depth());
  const Team team(context, blocked.blocks(), blocked.block_cycles());
  const Scratch<float> scratch(context, blocked.scratch_floats(), team.size());
  team.for_each([&](int64_t block, int member) { blocked.compute(block, scratch.get(member)); });
}

inline void run(Context& context, const AddMatmul& sum) {
  run(context, static_cast<const Matmul&>(sum));
}

inline void run(Context& context, const GroupedMatmul& all) {
  require(!all.indices, "a GPU, for a product with a lookup");
  int64_t first = 0;
  for (int64_t group = 0; group < all.batch; ++group) {
    const int32_t end = all.ends[group];
    if (end < first || end > all.places()) raise_fault(Fault::Index, end, all.places() + 1);
    Matmul one = all;
    one.batch = 1;
    if (all.along_depth) {
      one.k = end - first;
      one.a.data = advance(all.a, first * all.a.strides[2]).data;
      one.b.data = advance(all.b, first * all.b.strides[1]).data;
      one.out = advance(all.out, group * all.m * all.n);
    } else {
      one.m = end - first;
      one.a.data = advance(all.a, first * all.a.strides[1]).data;
      one.b.data = advance(all.b, group * all.b.strides[0]).data;
      if (all.bias.data) one.bias = advance(all.bias, group * all.n);
      one.out = advance(all.out, first * all.n);
    }
    run(context, one);
    first = end;
  }
  const int64_t left = all.along_depth ? 0 : (all.m - first) * all.n * size_of(all.out.dtype);
  if (left > 0) std::memset(advance(all.out, first * all.n).data, 0, left);
}

}  // namespace ft::cpu::FT_ISA
