// Chooses a decoding block's shape and the count of splits, and launches the kernels.
#pragma once

#include "gpu/attention/decode/combine.cuh"
#include "gpu/attention/decode/kernel.cuh"

namespace ft::portable::decoding {

// As many splits as give each multiprocessor its fill of blocks in one wave, within what the
// longest possible sequence is worth. Lengths play no part, so a captured graph serves them all.
inline int32_t count_splits(const gpu::Context& context, const AttentionProblem& p,
                            int64_t blocks) {
  constexpr int kBlocksEach = 2, kLeastKeys = 128, kMostSplits = 256;
  const int64_t visible =
      lesser<int64_t>(p.keys, int64_t(p.reach.left) + p.reach.right + p.queries);
  const int64_t wanted = kBlocksEach * context.multiprocessors / blocks;
  return int32_t(std::clamp<int64_t>(lesser(wanted, visible / kLeastKeys), 1, kMostSplits));
}

template <class Shape>
void launch_splits(const gpu::Context& context, const AttentionForward& p, Division division) {
  using Mma = typename Shape::Mma;
  const int64_t rows = p.row_index(p.batch, 0, 0), parts = rows * division.splits;
  const int64_t blocks = int64_t(p.sequences) * p.kv_heads * division.row_tiles * division.splits;
  Partials<Mma> partials{};
  if (division.splits > 1) {
    partials = {context.scratch.take<Mass<Mma>>(parts),
                context.scratch.take<float>(parts * p.value_dim)};
  }
  gpu::launch(context, attend_split<Shape>, {blocks, Shape::kThreads, sizeof(SharedMemory<Shape>)},
              p, division, partials, context.fault);
  if (division.splits == 1) return;
  gpu::launch(context, combine_splits<Mma>,
              {rows * ceil_div(p.value_dim, kCombineDims), kCombineWarps * gpu::kWarpSize}, p,
              partials, division.splits);
}

template <class Chip, class T, int kDim, WarpsShare kShare>
void launch_shape(const gpu::Context& context, const AttentionForward& p) {
  using Chosen = Shape<Chip, T, kDim, kShare>;
  static_assert(sizeof(SharedMemory<Chosen>) <= Chip::kSharedBytes, "a block fits on its chip");
  const int64_t row_tiles = ceil_div(packed_rows(p), Chosen::kRows);
  require(row_tiles <= INT32_MAX, "fewer than 2^31 tiles of queries");
  const int32_t splits = count_splits(context, p, row_tiles * p.sequences * p.kv_heads);
  launch_splits<Chosen>(context, p, {int32_t(row_tiles), splits});
}

template <class Chip, class T, int kDim>
void launch_padded(const gpu::Context& context, const AttentionForward& p) {
  if (packed_rows(p) <= kBlock) return launch_shape<Chip, T, kDim, WarpsShare::Keys>(context, p);
  launch_shape<Chip, T, kDim, WarpsShare::Rows>(context, p);
}

template <class Chip, class T>
void launch_typed(const gpu::Context& context, const AttentionForward& p) {
  const int32_t dims = greater(p.head_dim, p.value_dim);
  if (dims <= 64) return launch_padded<Chip, T, 64>(context, p);
  if (dims <= 128) return launch_padded<Chip, T, 128>(context, p);
  launch_padded<Chip, T, 256>(context, p);
}

template <class Chip>
void launch(const gpu::Context& context, const AttentionForward& p) {
  if (p.heads == 0) return;
  if (p.dtype == DType::Float16) return launch_typed<Chip, gpu::Float16>(context, p);
  if (p.dtype == DType::BFloat16) return launch_typed<Chip, gpu::BFloat16>(context, p);
  launch_typed<Chip, float>(context, p);
}

}  // namespace ft::portable::decoding
