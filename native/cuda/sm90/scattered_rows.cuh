// Rows that lie anywhere would take TMA an instruction for each. So a warp copies them into a tile
// instead. It gets few of its scheduler's cycles, so each row must take few instructions.
#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

template <class T>
class ScatteredRows {
 public:
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr uint32_t kNowhere = ~0u;

  // A row has `columns` elements, and starts some count of chunks after `first`.
  FT_DEVICE ScatteredRows(const T* first, int columns)
      : from_(reinterpret_cast<const uint4*>(first) + lane_index() % 8),
        columns_left_(columns - lane_index() % 8 * kChunk) {
    asm volatile("" : "+l"(from_));  // A row's address is then one instruction.
  }

  // Starts to copy the tile's 32 rows from `top` on, where `own` is the lane's count of chunks.
  // Eight lanes take a row's line in each panel, and what is not there becomes 0.
  template <int kRows, int kColumns>
  FT_DEVICE void copy(SharedTile<T, kRows, kColumns>& tile, int top, uint32_t own) const {
    const int lane = lane_index();
    const uint32_t to[] = {shared_address(&tile.chunk(lane / 8, lane % 8 * kChunk)),
                           shared_address(&tile.chunk(lane / 8 + 4, lane % 8 * kChunk))};
    gpu::sync_warp();
    uint32_t starts[8];
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) starts[pass] = __shfl_sync(~0u, own, lane / 8 + 4 * pass);
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kColumns / kPanelColumns<T>; ++panel)
        copy_chunk(to[pass % 2] + (top + pass / 2 * 8) * kPanelRowBytes + panel * tile.kPanelBytes,
                   from_ + starts[pass] + 8 * panel,
                   starts[pass] != kNowhere && panel * kPanelColumns<T> < columns_left_);
    }
  }

 private:
  const uint4* from_;
  const int columns_left_;
};

}  // namespace ft::sm90
