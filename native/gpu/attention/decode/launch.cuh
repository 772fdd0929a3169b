// Chooses a decoding block's shape and the count of splits, and launches the kernels.
#pragma once

#include "gpu/attention/decode/kernel.cuh"
#include "gpu/attention/decode/splits.h"
#include "gpu/attention/mods/arguments.h"
#include "gpu/context.h"

namespace ft::portable::decoding {

// Keys that only one block reads need not push out of L2 what other kernels left there, much of it
// still to be written back. That saves a fixed time but costs a little bandwidth, so long reads
// are better off without it.
inline bool should_evict_first(const AttentionProblem& p, int32_t row_tiles) {
  constexpr double kLongReadBytes = 256 << 20;
  const double key_bytes = double(p.kv_heads) * (p.head_dim + p.value_dim) * size_of(p.dtype);
  return row_tiles == 1 && key_bytes * p.sequences * most_visible(p) < kLongReadBytes;
}

template <class Shape>
void launch_splits(const gpu::Context& context, const AttentionForward& p, int32_t row_tiles,
                   int32_t splits) {
  using Mma = typename Shape::Mma;
  const int64_t blocks = int64_t(p.batch) * p.kv_heads * row_tiles * splits;
  const int64_t parts = p.row_index(p.batch, 0, 0) * splits, panels = count_panels(p);
  Plan<Shape> plan{
      row_tiles, {splits, nullptr, nullptr}, {}, should_evict_first(p, row_tiles), context.fault};
  if (splits > 1) {
    plan.partials.masses = context.scratch.take<Mass<Mma>>(parts);
    plan.partials.sums = context.scratch.take<float>(parts * p.value_dim);
    if (Shape::kSharesKeys && panels <= lesser<int64_t>(blocks, context.multiprocessors / 2)) {
      plan.last_blocks = {uint32_t(panels), context.work_counter};
    }
  }
  const gpu::Grid grid{blocks, Shape::kThreads, sizeof(SharedMemory<Shape>)};
  if constexpr (Shape::Variant::kGenerated) {
    // One route serves all of a sequence's queries, which are at most a block of them.
    plan.arguments = gpu::mod_arguments(
        context, p,
        {gpu::Axis::Queries, kBlock, Shape::kKeys, p.group_size(), gpu::RouteOptions::ByPosition});
    const GeneratedParams<Shape> params{p, plan};
    gpu::launch_generated(context, p, 0, grid, &params);
  } else {
    gpu::launch_early(context, attend_split<Shape>, grid, p, plan);
  }
  if (splits == 1 || plan.last_blocks.count > 0) return;
  gpu::launch_early(context, combine_splits<Mma>, {panels, kCombineWarps * gpu::kWarpSize}, p,
              plan.partials);
}

template <class Chip, class Variant, class T, int kDim, WarpsShare kShare>
void launch_shape(const gpu::Context& context, const AttentionForward& p) {
  using Chosen = Shape<Chip, T, kDim, kShare, Variant>;
  static_assert(sizeof(SharedMemory<Chosen>) <= Chip::kSharedBytes, "a block fits on its chip");
  const int64_t row_tiles = count_row_tiles(p, Chosen::kRows);
  require(row_tiles * Chosen::kRows <= INT32_MAX, "fewer than 2^31 queries in a group of heads");
  const int32_t splits = count_splits(p, row_tiles * p.batch * p.kv_heads, context.multiprocessors);
  launch_splits<Chosen>(context, p, int32_t(row_tiles), splits);
}

template <class Chip, class Variant, class T, int kDim>
void launch_padded(const gpu::Context& context, const AttentionForward& p) {
  if (packed_rows(p) <= kBlock && !p.query_offsets)
    return launch_shape<Chip, Variant, T, kDim, WarpsShare::Keys>(context, p);
  launch_shape<Chip, Variant, T, kDim, WarpsShare::Rows>(context, p);
}

template <class Chip, class Variant, class T>
void launch_typed(const gpu::Context& context, const AttentionForward& p) {
  const int32_t dims = greater(p.head_dim, p.value_dim);
  if (dims <= 64) return launch_padded<Chip, Variant, T, 64>(context, p);
  if (dims <= 128) return launch_padded<Chip, Variant, T, 128>(context, p);
  launch_padded<Chip, Variant, T, 256>(context, p);
}

template <class Chip, class Variant = BuiltInVariant>
void launch(const gpu::Context& context, const AttentionForward& p) {
  if (p.heads == 0) return;
  if (p.dtype == DType::Float16) return launch_typed<Chip, Variant, gpu::Float16>(context, p);
  if (p.dtype == DType::BFloat16) return launch_typed<Chip, Variant, gpu::BFloat16>(context, p);
  launch_typed<Chip, Variant, float>(context, p);
}

}  // namespace ft::portable::decoding
