// Rounds a matrix to float8 along its rows and its columns in one pass. A block takes a square
// tile, and a thread a square patch of that. Generated kernels compute their patches themselves.
#pragma once

#include "common/float8_blocks.h"
#include "gpu/float8.cuh"
#include "gpu/matrix.cuh"

namespace ft::gpu::tiles {

using namespace values;

// As in lib/ir/emit-blocks.ts.
inline constexpr int kTile = Float8Blocks::kSize, kPatches = kTile / kWide;
inline constexpr int kTileThreads = kPatches * kPatches;
static_assert(2 * kTile == kTileThreads, "a thread for each row and column");

enum Side { kRows, kColumns };

// Held as words, so that two 16-bit elements share a register.
template <class T>
struct Patch {
  using Row = Pack<T, kWide>;
  using Words = Pack<uint32_t, sizeof(Row) / 4>;
  Words rows[kWide] = {};

  template <Side kSide>
  FT_DEVICE float along(int line, int place) const {
    return float(bit_cast<Row>(rows[kSide == kRows ? line : place])[kSide == kRows ? place : line]);
  }

  template <Side kSide>
  FT_DEVICE Pack<uint32_t, kWide> peaks() const {
    Pack<uint32_t, kWide> peaks{};
#pragma unroll
    for (int i = 0; i < kWide * kWide; ++i) {
      const int line = i / kWide;
      peaks[line] = greater(peaks[line], magnitude_of(along<kSide>(line, i % kWide)));
    }
    return peaks;
  }

  template <Side kSide>
  FT_DEVICE void store_codes(const Float8Blocks& to, int64_t first_line, int64_t place,
                             const float* factors) const {
    if (!to.codes || first_line >= to.lines || place >= to.length) return;
#pragma unroll
    for (int line = 0; line < kWide; ++line) {
      const auto scaled = [&](int i) { return along<kSide>(line, i) * factors[line]; };
      *reinterpret_cast<Pack<uint32_t, 2>*>(&to.code(first_line + line, place)) = {
          pack_float8(scaled(0), scaled(1), scaled(2), scaled(3)),
          pack_float8(scaled(4), scaled(5), scaled(6), scaled(7))};
    }
  }
};

struct Extent {
  int64_t rows, columns, tiles_across;
};

// A thread's patch of its block's tile.
class Place {
 public:
  FT_DEVICE explicit Place(const Extent& extent)
      : extent_(extent),
        top_(int64_t(blockIdx.x / uint32_t(extent.tiles_across)) * kTile),
        left_(int64_t(blockIdx.x % uint32_t(extent.tiles_across)) * kTile) {}

  FT_DEVICE int64_t row(int i = 0) const { return top_ + down() + i; }
  FT_DEVICE int64_t column() const { return left_ + along(); }
  FT_DEVICE bool holds(int i) const { return row(i) < extent_.rows && column() < extent_.columns; }

  FT_DEVICE Pack<int32_t, kWide> columns() const {
    Pack<int32_t, kWide> all;
#pragma unroll
    for (int i = 0; i < kWide; ++i) all[i] = int32_t(column()) + i;
    return all;
  }

  // The next three take the patch's row `i`, where the columns are a multiple of kWide. Past the
  // matrix's edges a load gives other elements of it, so that no load needs a branch.
  template <class T, bool kByRow, bool kAligned>
  FT_DEVICE auto load(const Matrix<T, kByRow, kAligned>& from, int i) const {
    return from.load(
        from.at(lesser(row(i), extent_.rows - 1), lesser(column(), extent_.columns - kWide)));
  }

  template <class T, bool kAligned, class Value>
  FT_DEVICE void store(const Matrix<T, false, kAligned>& to, int i, const Value& value) const {
    if (holds(i)) to.store(to.at(row(i), column()), narrowed<T, kWide>(value));
  }

  template <class T, class Value>
  FT_DEVICE void set(Patch<T>& patch, int i, const Value& value) const {
    const auto words = bit_cast<typename Patch<T>::Words>(narrowed<T, kWide>(value));
    patch.rows[i] = each([&](uint32_t word) { return holds(i) ? word : 0u; }, words);
  }

  // All of the block's threads call it.
  template <class T>
  FT_DEVICE void round(const Patch<T>& patch, const Float8Blocks& by_row,
                       const Float8Blocks& by_column) const {
    __shared__ Pack<uint32_t, kWide> peaks[2][kPatches][kPatches];
    __shared__ uint32_t of_warps[kTileThreads / kWarpSize];
    __shared__ float factors[2][kTile];
    peaks[kRows][along() / kWide][down() / kWide] = patch.template peaks<kRows>();
    peaks[kColumns][down() / kWide][along() / kWide] = patch.template peaks<kColumns>();
    __syncthreads();

    const int side = threadIdx.x / kTile, line = threadIdx.x % kTile;
    uint32_t peak = 0;
    for (const auto& part : peaks[side]) peak = greater(peak, part[line / kWide][line % kWide]);
    const Float8Blocks own = side == kRows ? by_row : by_column;
    if (by_row.has_squares || by_column.has_squares) {
      uint32_t of_warp = peak;
#pragma unroll
      for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2)
        of_warp = greater(of_warp, shuffle_xor(of_warp, lanes));
      if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
      __syncthreads();
      for (const uint32_t other : of_warps) peak = own.has_squares ? greater(peak, other) : peak;
    }
    const float scale = float8_scale(peak);
    factors[side][line] = 1 / scale;
    const int64_t own_line = (side == kRows ? top_ : left_) + line;
    if (own.codes && own_line < own.lines && (line == 0 || !own.has_squares))
      own.set_scale(own_line, side == kRows ? left_ : top_, scale);
    __syncthreads();

    patch.template store_codes<kRows>(by_row, row(), column(), factors[kRows] + down());
    patch.template store_codes<kColumns>(by_column, column(), row(), factors[kColumns] + along());
  }

 private:
  // A warp's patches lie 4 high and 8 wide, so that it writes whole sectors of the transpose too.
  static FT_DEVICE int down() { return (threadIdx.x / 64 * 4 + threadIdx.x / 8 % 4) * kWide; }
  static FT_DEVICE int along() { return (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * kWide; }

  const Extent extent_;
  const int64_t top_, left_;
};

}  // namespace ft::gpu::tiles
