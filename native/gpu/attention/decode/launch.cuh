// Chooses a decoding block's shape and the count of splits, and launches the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "gpu/attention/decode/kernel.cuh"
#include "gpu/attention/decode/launch_combine.cuh"
#include "gpu/attention/decode/splits.h"
#include "gpu/attention/mods/arguments.h"
#include "gpu/context.h"

namespace ft::portable::decoding {

// Keys that only one block reads need not push out of L2 what other kernels left there, much of it
// still to be written back. That saves a fixed time but costs a little bandwidth, so long reads
// are better off without it.
inline bool should_evict_first(const AttentionProblem& p, int32_t row_tiles) {
  constexpr double kLongReadBytes = 256 << 20;
  return row_tiles == 1 && cache_bytes(p) < kLongReadBytes;
}

inline bool has_constant_places(const gpu::Context& context, const AttentionProblem& p) {
  const auto places = {p.query_offsets, p.key_offsets, p.key_lengths, p.key_starts, p.pages.table};
  return std::all_of(places.begin(), places.end(),
                     [&](const int32_t* data) { return !data || context.is_constant(data); });
}

template <class Shape>
void launch_splits(const gpu::Context& context, const AttentionForward& p, int32_t row_tiles,
                   Waves waves, size_t shared_bytes) {
  const int32_t splits = waves.splits;
  const int64_t blocks = int64_t(p.batch) * p.kv_heads * row_tiles * splits;
  const int64_t panels = count_panels(p);
  Plan<Shape> plan{row_tiles,
                   take_partials<typename Shape::Mma>(context, p, p.batch, splits),
                   {},
                   should_evict_first(p, row_tiles),
                   context.fault};
  if (splits > 1 && Shape::kSharesKeys &&
      panels <= lesser<int64_t>(blocks, context.multiprocessors / 2))
    plan.last_blocks = {uint32_t(panels), context.work_counters};
  const gpu::Grid grid{blocks, Shape::kThreads, shared_bytes};
  if constexpr (Shape::Variant::kGenerated) {
    // One tile list serves all of a sequence's queries, which are at most a block of them.
    plan.arguments = gpu::mod_arguments(context, p,
                                        {gpu::Axis::Queries, kBlock, Shape::kKeys, p.group_size(),
                                         gpu::TileListOptions::ByPosition});
    const GeneratedParams<Shape> params{p, plan};
    gpu::launch_generated(context, p, 0, grid, &params);
  } else {
    plan.has_constant_places = has_constant_places(context, p);
    plan.is_one_wave = blocks <= int64_t(waves.resident) * context.multiprocessors;
    gpu::launch_early(context, attend_split<Shape>, grid, p, plan);
  }
  if (splits > 1 && plan.last_blocks.count == 0) launch_combine(context, p, plan.partials);
}

// Shared memory that no block uses keeps more than `resident` blocks from a multiprocessor.
template <class Chip, class Shape>
size_t padded_bytes(Residency residency, int resident) {
  return lesser<size_t>(sizeof(SharedMemory<Shape>) * residency.most / resident,
                        Chip::kSharedBytes);
}

// Gives false where the batch does not suit shares.
template <class Chip, class Shape>
bool launch_shares(const gpu::Context& context, const AttentionForward& p, Residency residency) {
  const int head_bits = count_head_bits(p, Shape::kWarps, context.multiprocessors, residency);
  const int32_t count =
      count_shares(p, p.kv_heads >> head_bits, context.multiprocessors, residency);
  const int64_t blocks = int64_t(count) * (p.kv_heads >> head_bits);
  // The kernel finds its place in 32 bits.
  const int64_t room =
      p.sequences * ((most_visible(p) << head_bits) / Shape::kKeys + 1 + 2 * kMargin);
  if (count == 0 || blocks > gpu::kWorkCounters || room * greater(count, kMostParts) > INT32_MAX)
    return false;
  const Plan<Shape> plan{1,
                         take_partials<typename Shape::Mma>(context, p, 1, p.sequences + count),
                         {},
                         should_evict_first(p, 1),
                         context.fault,
                         {},
                         has_constant_places(context, p),
                         true,
                         {count, head_bits, context.work_counters}};
  const int resident = int(ceil_div<int64_t>(blocks, context.multiprocessors));
  gpu::launch_early(context, attend_split<Shape>,
                    {blocks, Shape::kThreads, padded_bytes<Chip, Shape>(residency, resident)}, p,
                    plan);
  return true;
}

template <class Chip, class Shape>
int32_t count_row_tiles_of(const AttentionProblem& p) {
  static_assert(sizeof(SharedMemory<Shape>) <= Chip::kSharedBytes, "a block fits on its chip");
  const int64_t row_tiles = count_row_tiles(p, Shape::kRows);
  require(row_tiles * Shape::kRows <= INT32_MAX, "fewer than 2^31 queries in a group of heads");
  return int32_t(row_tiles);
}

// How many blocks a multiprocessor holds. A generated kernel is taken to have the usual two.
template <class Shape>
int count_resident(const gpu::Context& context) {
  if constexpr (Shape::Variant::kGenerated) {
    return 2;
  } else {
    static const int count =
        gpu::count_resident_blocks(context, reinterpret_cast<const void*>(attend_split<Shape>),
                                   Shape::kThreads, sizeof(SharedMemory<Shape>));
    return count;
  }
}

// Blocks whose warps share out the rows are bound by their products, so only all that fit are
// enough.
template <class Shape>
Residency residency_of(const gpu::Context& context, const AttentionProblem& p) {
  constexpr double kBytesInFlight = 40 << 10;
  const double own = greater(Shape::kSlots - 1, 1) * Shape::kKeys * key_bytes(p) / 2;
  const int most = greater(count_resident<Shape>(context), 1);
  const int busy = greater(int(std::ceil(kBytesInFlight / own)), 2);
  return {Shape::kSharesKeys ? lesser(busy, most) : most, most};
}

template <class Chip, class Shape>
void launch_shape(const gpu::Context& context, const AttentionForward& p) {
  const int32_t row_tiles = count_row_tiles_of<Chip, Shape>(p);
  const int64_t blocks = int64_t(row_tiles) * p.batch * p.kv_heads;
  const Residency residency = residency_of<Shape>(context, p);
  if constexpr (Shape::kSharesKeys && !Shape::Variant::kGenerated) {
    if (launch_shares<Chip, Shape>(context, p, residency)) return;
  }
  const int32_t least = splits_for_uneven(p, blocks, context.multiprocessors);
  const Waves waves = plan_waves(p, blocks, context.multiprocessors, residency, least);
  launch_splits<Shape>(context, p, row_tiles, waves,
                       padded_bytes<Chip, Shape>(residency, waves.resident));
}

// Calls `visit` with a value of the elements' type, and with the padded head dim as a constant.
template <class Visitor>
void with_element_and_dim(const AttentionProblem& p, Visitor visit) {
  const auto with_dim = [&](auto element) {
    const int32_t dims = greater(p.head_dim, p.value_dim);
    if (dims <= 64) return visit(element, std::integral_constant<int, 64>{});
    if (dims <= 128) return visit(element, std::integral_constant<int, 128>{});
    visit(element, std::integral_constant<int, 256>{});
  };
  if (p.heads == 0) return;
  if (p.dtype == DType::Float16) return with_dim(gpu::Float16{});
  if (p.dtype == DType::BFloat16) return with_dim(gpu::BFloat16{});
  with_dim(float{});
}

template <class Chip, class Variant = BuiltInVariant>
void launch(const gpu::Context& context, const AttentionForward& p) {
  with_element_and_dim(p, [&](auto element, auto dim) {
    using T = decltype(element);
    constexpr int kDim = decltype(dim)::value;
    const bool has_few_rows = packed_rows(p) <= kBlock && !p.query_offsets;
    // Head dims of up to 96 and 192, whose padding would take time and room from the reads.
    if constexpr (sizeof(T) == 2 && !Variant::kHasFloat8Cache && Chip::kMaxSlots > 2 && kDim > 64) {
      constexpr int kNarrow = kDim / 4 * 3;
      if (has_few_rows && greater(p.head_dim, p.value_dim) <= kNarrow)
        return launch_shape<Chip, Shape<Chip, T, kNarrow, WarpsShare::Keys, Variant>>(context, p);
    }
    if constexpr (sizeof(T) == 2 || !Variant::kHasFloat8Cache) {
      if (has_few_rows)
        return launch_shape<Chip, Shape<Chip, T, kDim, WarpsShare::Keys, Variant>>(context, p);
      launch_shape<Chip, Shape<Chip, T, kDim, WarpsShare::Rows, Variant>>(context, p);
    }
  });
}

}  // namespace ft::portable::decoding
