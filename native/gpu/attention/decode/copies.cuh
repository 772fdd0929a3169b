// Copying rows that lie anywhere into a tile. Finding a row is dear, so each lane finds one.
#pragma once

#include "gpu/attention/decode/shape.cuh"
#include "gpu/float8.cuh"

namespace ft::portable::decoding {

// A warp's equal share of a tile of kTileRows.
template <class Shape, int kTileRows, class Element>
struct WarpShare {
  static constexpr int kRows = kTileRows / Shape::kWarps;
  static_assert(kRows <= gpu::kWarpSize, "a lane for each row");

  static FT_DEVICE int first_row() { return warp_index() * kRows; }
  static FT_DEVICE int own_row() { return first_row() + lane_index() % kRows; }

  // `own` is where the lane's row lies. A row that is null becomes 0, as do the columns past
  // `dims`.
  template <class Copier, class View>
  static FT_DEVICE void copy(const Copier& copier, View&& to, const Element* own, int dims) {
    constexpr int kChunk = kChunkBytes / sizeof(Element), kChunks = Shape::kDim / kChunk;
    // The lanes take whole lines of 128 bytes, or else halves.
    constexpr int kAlong = kChunks % 8 == 0 ? 8 : 4, kDown = gpu::kWarpSize / kAlong;
    unrolled<greater(kRows / kDown, 1)>([&](int pass) {
      const int row = pass * kDown + lane_index() / kAlong;
      const auto from = bit_cast<const Element*>(gpu::shuffle(bit_cast<uint64_t>(own), row));
      if (kRows < kDown && row >= kRows) return;  // Wavefronts of 64 have lanes to spare.
      unrolled<kChunks / kAlong>([&](int line) {
        const int column = (line * kAlong + lane_index() % kAlong) * kChunk;
        copier.copy(to.at(first_row() + row, column), from + column, from && column < dims);
      });
    });
  }
};

// Keys or values as a float8 cache has them, which no product reads.
template <class Shape>
struct Float8Tile {
  using T = typename Shape::T;
  static constexpr int kAcross = Shape::kDim / 8;

  gpu::Pack<uint16_t, 4> pairs[Shape::kKeys][kAcross];

  FT_DEVICE Float8Tile& view() { return *this; }
  FT_DEVICE void* at(int row, int column) { return &pairs[row][column / 8]; }

  // Converts the warp's share, which is exact.
  FT_DEVICE void widen(SharedView<T> to) const {
    using Share = WarpShare<Shape, Shape::kKeys, Float8>;
    unrolled<Share::kRows * kAcross / gpu::kWarpSize>([&](int pass) {
      const int index = pass * gpu::kWarpSize + lane_index();
      const int row = Share::first_row() + index / kAcross, place = index % kAcross;
      const auto own = pairs[row][place];
      gpu::Pack<uint32_t, 4> words;
      unrolled<4>([&](int i) { words[i] = gpu::widen_float8<T>(own[i]); });
      *reinterpret_cast<decltype(words)*>(to.at(row, 8 * place)) = words;
    });
  }
};

}  // namespace ft::portable::decoding
