// What a product's epilogue sees of one tile. As in a fused kernel, a thread takes runs of kWide
// neighbours, here one from each of its rows.
#pragma once

#include "cuda/sm90/tiles.cuh"
#include "gpu/matrix.cuh"
#include "gpu/squares.cuh"

namespace ft::sm90::product {

using namespace gpu::values;
using gpu::BFloat16, gpu::Float16, gpu::kWide, gpu::Pack;

// As in lib/ir/product.ts.
inline constexpr int kTileRows = 128, kTileColumns = 256, kFinishingWarps = 3;

// Each team's share of each column's sum, as a dense matrix with a row for each team of each tile.
struct ColumnSums {
  float* partial;
};

// For each row, each tile's share of its root mean square: a dense matrix whose rows have the same
// root mean square as the whole ones.
struct RowNorms {
  float* partial;
};

// The size of a matrix that is repeated down and along. No tile has rows of two repeats.
struct Repeats {
  int64_t rows, columns;
};

// A thread's place in a tile. It takes its rows kBatch at a time, as the `slot`s of a batch.
template <class T, int kSums, int kBatch>
class Tile {
 public:
  static constexpr int kColumns = kTileColumns / kSums, kTeamSize = kColumns / kWide;
  // The teams take the rows in turn.
  static constexpr int kTeams = 32 * kFinishingWarps / kTeamSize, kBatchRows = kBatch * kTeams;

  FT_DEVICE Tile(SharedTile<T, kTileRows, kTileColumns>& sums, int top, int left, int rows,
                 int columns)
      : sums_(sums),
        top_(top),
        column_(left + own_column()),
        rows_(rows),
        columns_(columns),
        held_(column_ < columns ? lesser(rows - top, kTileRows) - team() : 0) {}

  // The thread's elements of a matrix. A warp has no other to hide its waits behind, so it loads
  // each batch while it works on the one before.
  template <class Element, bool kByRow, bool kAligned>
  class Cursor {
   public:
    FT_DEVICE Cursor(const Tile& tile, const Matrix<Element, kByRow, kAligned>& matrix)
        : tile_(tile),
          first_(matrix.at(tile.top_ + team(), tile.column_)),
          step_(kTeams * matrix.pitch) {}

    // One batch is too short to hide the memory's latency, so L2 is asked for the whole tile. The
    // threads that share a cache line take its rows in turn.
    FT_DEVICE void start() {
      constexpr int kSharing = 128 / sizeof(Elements);
#pragma unroll
      for (int row = 0; !kByRow && row * kTeams < kTileRows; row += kSharing) {
        const int own = row + thread() % kSharing;
        if (tile_.holds(own)) gpu::prefetch(first_ + own * step_);
      }
      load_ahead(0);
    }

    // A warp's loads end in order, so all of a batch's start together.
    FT_DEVICE void load_ahead(int batches) {
#pragma unroll
      for (int slot = 0; slot < kBatch; ++slot) {
        const int ahead = batches * kBatch + slot;
        now_[slot] = next_[slot];
        if (tile_.holds(ahead)) next_[slot] = Source::load(first_ + ahead * step_);
      }
    }

    FT_DEVICE auto value(int slot) const { return now_[slot].value(); }

    template <class Value>
    FT_DEVICE void store(int slot, const Value& value) const {
      const Elements elements = narrowed<Element, kWide>(value);
      Element* const to = first_ + slot * step_;
      if constexpr (sizeof(Element) > 1) {
        if (Source::is_aligned(first_)) {
          const auto vectors = bit_cast<Pack<uint4, sizeof(Elements) / 16>>(elements);
#pragma unroll
          for (int i = 0; i < sizeof(Elements) / 16; ++i)
            store_if(tile_.holds(slot), reinterpret_cast<uint4*>(to) + i, vectors[i]);
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        if (tile_.holds(slot)) to[i] = elements[i];
      }
    }

    FT_DEVICE void advance() { first_ += kBatch * step_; }

   private:
    using Elements = Pack<Element, kWide>;
    using Source = Matrix<Element, kByRow, kAligned>;

    const Tile& tile_;
    Element* first_;
    const int64_t step_;
    typename Source::Loaded now_[kBatch] = {}, next_[kBatch] = {};
  };

  template <class Element, bool kByRow, bool kAligned>
  FT_DEVICE auto cursor(const Matrix<Element, kByRow, kAligned>& matrix) const {
    return Cursor<Element, kByRow, kAligned>(*this, matrix);
  }

  // The thread's elements of a matrix whose rows are all the same.
  template <class Element, bool kByRow, bool kAligned>
  FT_DEVICE auto constant(const Matrix<Element, kByRow, kAligned>& matrix) const {
    return matrix.load(matrix.at(0, column_ < columns_ ? column_ : 0)).value();
  }

  // The matrix, moved so that the thread finds its part of the repeat that the tile is in.
  template <bool kAligned>
  FT_DEVICE auto repeated(Matrix<float, false, kAligned> matrix, const Repeats& size) const {
    matrix.data = matrix.at(top_ % int(size.rows) - top_, column_ % int(size.columns) - column_);
    return matrix;
  }

  // A team is a warp here, so another lane has the head's other half.
  FT_DEVICE auto rotate_half(const Halves<T, kWide>& value, int pairs) const {
    static_assert(kTeamSize == 32);
    const uint32_t signs = own_column() & pairs ? 0 : 0x80008000;
    const auto traded = [&](uint32_t pair) {
      return gpu::shuffle_xor(pair, pairs / kWide) ^ signs;
    };
    return widened(bit_cast<Pack<T, kWide>>(each(traded, value.pairs)));
  }

  // Calls `start`, then visit(slot) for each slot, and then `end`, for each batch.
  template <class Start, class Visitor, class End>
  FT_DEVICE void each_row(Start start, Visitor visit, End end) {
#pragma unroll 1
    for (int row = team(); row < kTileRows + team(); row += kBatchRows, held_ -= kBatchRows) {
      start();
#pragma unroll
      for (int i = 0; i < kBatch * kSums; ++i) {
        const int own_row = (row + i / kSums * kTeams) % kTileRows;
        chunks_[i] = sums_.chunk(own_row, i % kSums * kColumns + own_column());
      }
#pragma unroll
      for (int slot = 0; slot < kBatch; ++slot) visit(slot);
      end();
    }
  }

  FT_DEVICE auto sum(int which, int slot) const {
    return widened(bit_cast<Pack<T, kWide>>(chunks_[slot * kSums + which]));
  }

  template <class Value>
  FT_DEVICE void accumulate(Pack<float, kWide>& totals, int slot, const Value& value) const {
#pragma unroll
    for (int i = 0; i < kWide; ++i)
      totals[i] = holds(slot) ? totals[i] + lane(value, i) : totals[i];
  }

  FT_DEVICE void finish(const ColumnSums& to, const Pack<float, kWide>& totals) const {
    const int64_t row = top_ / kTileRows * kTeams + team();
    if (column_ < columns_)
      gpu::store_words(to.partial + row * columns_ + column_,
                       bit_cast<Pack<uint32_t, kWide>>(totals));
  }

  // All of a warp's lanes call this.
  template <class Value>
  FT_DEVICE void measure(const RowNorms& to, int slot, const Value& value) const {
    using gpu::Squares;
    const auto walk = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kWide; ++i) visit(lane(value, i));
    };
    const auto across_team = [&](float own, auto combine) {
      float sum = holds(slot) ? own : 0.f;
#pragma unroll
      for (int lanes = 1; lanes < kTeamSize; lanes *= 2)
        sum = combine(sum, gpu::shuffle_xor(sum, lanes));
      return sum;
    };
    // Plain sums are several times faster, and nearly always fit.
    float sum = 0.f;
    walk([&](float each) { sum += each * each; });
    sum = across_team(sum, [](float a, float b) { return a + b; });
    if (__builtin_expect(__any_sync(~0u, !(sum < kInfinity)), 0))
      sum = across_team(Squares::over(walk), Squares::of);
    const int along = ceil_div(columns_, kColumns);
    const int64_t row = lesser(rows_, top_ + kTileRows) - held_ + slot * kTeams;
    if (own_column() == 0 && holds(slot))
      to.partial[row * along + column_ / kColumns] = Squares::root(sum * (float(along) / columns_));
  }

 private:
  static FT_DEVICE int thread() { return threadIdx.x - 32; }
  static FT_DEVICE int team() { return thread() / kTeamSize; }
  static FT_DEVICE int own_column() { return thread() % kTeamSize * kWide; }
  FT_DEVICE bool holds(int slot) const { return slot * kTeams < held_; }

  SharedTile<T, kTileRows, kTileColumns>& sums_;
  const int top_, column_, rows_, columns_;
  int held_;  // How far the matrix goes on within the tile, from the thread's first row of the
              // batch.
  uint4 chunks_[kBatch * kSums];
};

}  // namespace ft::sm90::product
