// Says whether any query tile of a backward pass has a row that is far from 0 (folded_scale.cuh).
// Most passes have none, and their main loops then never wait for the load of a tile's own flag.
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace ft::sm90 {

// A byte for each block of the kernel that prepares the tiles. Every byte is written on every pass,
// so none needs clearing.
struct FarTiles {
  static constexpr int kPerWord = sizeof(uint4);

  uint4* words;
  int word_count;

  // All of a block's threads call this. The last block also writes the rest of its word.
  FT_DEVICE void record(bool is_far) const {
    const int64_t index = int64_t(blockIdx.x) + threadIdx.x;
    const int64_t end =
        blockIdx.x == gridDim.x - 1 ? int64_t(word_count) * kPerWord : blockIdx.x + 1;
    if (index < end) reinterpret_cast<uint8_t*>(words)[index] = is_far;
  }

  // A whole warp calls this.
  FT_DEVICE bool any() const {
    uint32_t found = 0;
#pragma unroll 4
    for (int first = 0; first < word_count; first += 32) {
      const uint4 word = words[min(first + lane_index(), word_count - 1)];
      found |= word.x | word.y | word.z | word.w;
    }
    return __any_sync(~0u, found);
  }
};

}  // namespace ft::sm90
