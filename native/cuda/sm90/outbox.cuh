// Results on their way to global memory. A warp leaves its rows in shared memory, and goes on to
// its next job while TMA writes them.
#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

inline constexpr int kWarpRows = kGroupRows / 4;

template <class T, int kColumns>
struct Outbox {
  SharedTile<T, kWarpRows, kColumns> of_warp[4];

  // `box` and `first_column` are where the warpgroup's rows go. Wider ones go a part at a time.
  template <int kAll>
  FT_DEVICE void send(const CUtensorMap& map, Box box, const Accumulator<kAll>& from,
                      RowPair factors, int first_column = 0) {
#pragma unroll
    for (int part = 0; part < kAll; part += kColumns)
      send_part(map, box, from.values + part / 2, factors, first_column + part);
  }

 private:
  FT_DEVICE void send_part(const CUtensorMap& map, Box box, const float* values, RowPair factors,
                           int first_column) {
    const int warp = warp_uniform(warp_in_group()), lane = lane_index();
    auto& tile = of_warp[warp];
    await_stored_boxes();
    gpu::sync_warp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = values + column / 2 + 2 * i;
        words[i] = pack<T>(pair[0] * factors.half[i % 2], pair[1] * factors.half[i % 2]);
      }
      store_matrices(shared_address(&tile.chunk(lane % 16, column + lane / 16 * 8)), words);
    }
    publish_to_async();
    gpu::sync_warp();
    if (elect_lane()) {
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel)
        store_box(tile.panels[panel], map, first_column + panel * kPanelColumns<T>,
                  box.moved(warp * kWarpRows));
    }
    gpu::sync_warp();
  }
};

}  // namespace ft::sm90
