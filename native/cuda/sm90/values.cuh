// How the forward pass loads and sums values, which is where float8 differs from 16 bits.
#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

template <class T, int kKeys, int kDim>
struct ValueFormat {
  using Source = CUtensorMap;
  using Tile = SharedTile<T, kKeys, kDim>;
  using Out = T;
};

// wgmma takes float8 values only with their keys contiguous, and TMA cannot transpose. So a first
// kernel writes each tile to scratch memory just as it will lie in shared memory.
struct TransposedValues {
  uint4* chunks;
  int heads, tiles;
};

// A sequence's tiles count from its first key. Each packed one leaves a spare, so none overlap.
template <int kKeys>
FT_INLINE int first_value_tile(const AttentionProblem& p, const Sequence& sequence) {
  return p.query_offsets ? sequence.first_key / kKeys + sequence.index : 0;
}

template <int kKeys>
FT_INLINE int count_value_tiles(const AttentionProblem& p) {
  return ceil_div(p.keys, kKeys) + (p.query_offsets ? p.sequences : 0);
}

template <int kKeys, int kDim>
struct TransposedTile : SharedTile<Float8, kDim, kKeys> {
  static constexpr int kThreads = kKeys / 16 * (kDim / 4);
  static constexpr int kChunks = sizeof(TransposedTile::panels) / sizeof(uint4);
  using Image = uint4[kChunks];

  // The box's position counts tiles.
  FT_DEVICE void load(const TransposedValues& from, Box box, Barrier& done) {
    const int64_t index = (int64_t(box.batch) * from.heads + box.head) * from.tiles + box.position;
    load_bulk(reinterpret_cast<Image&>(this->panels),
              reinterpret_cast<const Image*>(from.chunks)[index], done);
  }
};

// A block for each tile, and a thread for 16 keys of 4 dims.
template <int kKeys, int kDim>
__global__ void __launch_bounds__(TransposedTile<kKeys, kDim>::kThreads)
    transpose_values(const __grid_constant__ AttentionForward problem, TransposedValues to) {
  using Tile = TransposedTile<kKeys, kDim>;
  const int tile = blockIdx.x % to.tiles, slice = blockIdx.x / to.tiles;
  const int first_dim = threadIdx.x % (kDim / 4) * 4, column = threadIdx.x / (kDim / 4) * 16;
  __shared__ Tile staging;
  const auto first_tile = [&](const Sequence& of) { return first_value_tile<kKeys>(problem, of); };
  const Sequence sequence = problem.query_offsets ? problem.last_sequence_by(tile, first_tile)
                                                  : problem.sequence(slice / to.heads);
  const Span keys{0, sequence.band.keys};

  uint32_t of_dim[4][4] = {};
#pragma unroll
  for (int place = 0; place < 16; ++place) {
    const int key = (tile - first_tile(sequence)) * kKeys + column + float8_column_at(place);
    const Float8* row =
        static_cast<const Float8*>(problem.v.data) +
        problem.v.offset(sequence.entry, sequence.first_key + key, slice % to.heads);
    const uint32_t word = keys.contains(key) && first_dim < problem.value_dim
                              ? *reinterpret_cast<const uint32_t*>(row + first_dim)
                              : 0;
#pragma unroll
    for (int dim = 0; dim < 4; ++dim)
      of_dim[dim][place / 4] |= (word >> 8 * dim & 0xff) << place % 4 * 8;
  }
#pragma unroll
  for (int dim = 0; dim < 4; ++dim) {
    const uint32_t* words = of_dim[dim];
    staging.chunk(first_dim + dim, column) = {words[0], words[1], words[2], words[3]};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < Tile::kChunks; i += Tile::kThreads)
    to.chunks[int64_t(blockIdx.x) * Tile::kChunks + i] = reinterpret_cast<uint4*>(&staging)[i];
}

template <int kKeys, int kDim>
struct ValueFormat<Float8, kKeys, kDim> {
  using Source = TransposedValues;
  using Tile = TransposedTile<kKeys, kDim>;
  using Out = gpu::BFloat16;

  // Tensor cores cut float8 products to 14 bits below the sum that they join, so a long row would
  // lose its later terms. Each tile's product therefore starts from 0, and is added in float32.
  static FT_DEVICE void add_product(Accumulator<kDim>& sums, Fragments<Float8, kKeys>& weights,
                                    const Tile& tile) {
    constexpr int kPartDims = 128;  // As many as fit the registers that the scores have left.
#pragma unroll
    for (int dim = 0; dim < kDim; dim += kPartDims) {
      Accumulator<kPartDims> product;
      mma_async<Overwrite>(product, weights, transposed(tile.template rows<kPartDims>(dim)));
      finish(product, weights);
#pragma unroll
      for (int i = 0; i < product.kCount; ++i) sums.values[dim / 2 + i] += product.values[i];
      sums.pin();
    }
  }
};

}  // namespace ft::sm90
