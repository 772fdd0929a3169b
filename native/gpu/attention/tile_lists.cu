#include "common/mods.h"
#include "gpu/attention/planner.cuh"
#include "gpu/attention/tile_lists.h"

namespace ft::gpu {
namespace {

struct TileLister : TileListOptions {
  Planner planner;
  BlockTable blocks;  // It has no `kinds` without a mask mod.
  int64_t count;      // Of tile lists: one for each planned tile, for each head that has its own.
  int32_t room;       // For the entries of one.
  int32_t* all_listed;
  SparseTile *tiles, *sorted;  // They are the same where the order is ByPosition.
  bool sorts_at_once;          // In the kernel that lists them, which is then one block.

  // Negative where there is nothing to visit.
  FT_DEVICE int32_t needs(const PlannedTile& tile, int32_t head, int32_t other_tile) const {
    const Band& band = tile.sequence.band;
    const Span own{tile.position, tile.position + length};
    const Span other{other_tile * other_length, (other_tile + 1) * other_length};
    const Span queries = axis == Axis::Queries ? own : other;
    const Span keys = axis == Axis::Queries ? other : own;
    const BlockKind kind = blocks.kinds
                               ? blocks.kind_of(tile.sequence, {head * group, (head + 1) * group},
                                                {queries.begin, lesser(queries.end, band.queries)},
                                                {keys.begin, lesser(keys.end, band.keys)})
                               : BlockKind::Full;
    if (kind == BlockKind::Empty) return -1;
    const bool is_inside = band.covers(queries, keys) && queries.end <= band.queries;
    const bool is_unmixed = tile.unmixed.begin <= other.begin && other.end <= tile.unmixed.end;
    return (kind == BlockKind::Full ? 0 : ListedTile::Mask) | (is_inside ? 0 : ListedTile::Bounds) |
           (is_unmixed ? 0 : ListedTile::Segments);
  }

  // A warp calls this together, and likewise `sort`.
  FT_DEVICE void fill_list(int64_t index) const {
    const int lane = threadIdx.x % kWarpSize, head = index / planner.count;
    int32_t* const listed_tiles = all_listed + index * room;
    SparseTile tile{planner.tile(index % planner.count), listed_tiles, 0};

    const Span others = tile.visible.tiles(other_length);
    for (int32_t first = others.begin; first < others.end; first += kWarpSize) {
      const int32_t other = first + lane;
      const int32_t needed = other < others.end ? needs(tile, head, other) : -1;
      const LaneMask visiting = lanes_where(needed >= 0);
      if (needed >= 0)
        listed_tiles[tile.listed_count + count_lanes(visiting & ((LaneMask(1) << lane) - 1))] =
            other << ListedTile::kNeedBits | needed;
      tile.listed_count += count_lanes(visiting);
    }
    if (lane > 0) return;
    if (tile.listed_count == 0)
      listed_tiles[0] = ListedTile::Mask | ListedTile::Bounds | ListedTile::Segments;
    tiles[index] = sorted[index] = tile;
  }

  // Ranks a tile list among its sequence's. Sequences stay apart, since each streams its own
  // tensors through L2.
  FT_DEVICE void sort(int64_t index) const {
    const SparseTile tile = tiles[index];
    if (tile.sequence.index < 0) return;
    const int32_t place = index % planner.count;
    const int32_t own = lesser(tile.position / length, place);
    const int32_t siblings =
        lesser(ceil_div(planner.positions(tile.sequence), length), planner.count - place + own);

    int32_t rank = 0;
    for (int32_t other = threadIdx.x % kWarpSize; other < siblings; other += kWarpSize) {
      const int32_t longer = tiles[index - own + other].listed_count - tile.listed_count;
      rank += longer == 0 ? other < own : (longer > 0) == (order == LongestFirst);
    }
    rank = across_warp(rank, [](int32_t a, int32_t b) { return a + b; });
    if (threadIdx.x % kWarpSize == 0) sorted[index - own + rank] = tile;
  }
};

constexpr int kMostThreads = 1024;

// A warp to a tile list. Both kernels wait before they admit the next, so that whatever wrote a
// mod's tables has ended by then: the compiler may move a read-only load ahead of that kernel's own
// wait.
__global__ void __launch_bounds__(kMostThreads)
    fill_tile_lists(const FT_GRID_CONSTANT TileLister lister) {
  await_last_kernel();
  admit_next_kernel();
  const int64_t index = thread_index() / kWarpSize;
  if (index >= lister.count) return;
  lister.fill_list(index);
  if (!lister.sorts_at_once) return;
  __syncthreads();
  lister.sort(index);
}

__global__ void sort_tile_lists(const FT_GRID_CONSTANT TileLister lister) {
  await_last_kernel();
  admit_next_kernel();
  const int64_t index = thread_index() / kWarpSize;
  if (index < lister.count) lister.sort(index);
}

}  // namespace

TileLists list_tiles(const Context& context, const AttentionProblem& problem,
                     const TileListOptions& options) {
  const Planner planner(context, problem, options.axis, options.length);
  const BlockTable& blocks = problem.mods->blocks;
  const int32_t heads = blocks.heads > 1 ? problem.heads / options.group : 1;
  const int32_t others = options.axis == Axis::Queries ? problem.keys : problem.queries;
  const int64_t count = int64_t(heads) * planner.count, threads = count * kWarpSize;
  const int32_t room = ceil_div(others, options.other_length);
  const bool sorts = options.order != TileListOptions::ByPosition;
  int32_t* const listed_tiles = context.scratch.take<int32_t>(count * room);
  SparseTile* const tiles = context.scratch.take<SparseTile>(count * (1 + sorts));
  // With few tile lists a launch costs more than they do.
  const bool at_once = sorts && threads <= kMostThreads;
  const TileLister lister{
      options, planner, blocks, count, room, listed_tiles, tiles, tiles + count * sorts, at_once};
  const Grid grid = at_once ? Grid{count > 0, int(threads)} : thread_for_each(threads);
  launch_early(context, fill_tile_lists, grid, lister);
  if (sorts && !at_once) launch_early(context, sort_tile_lists, grid, lister);
  return {lister.sorted, heads > 1 ? planner.count : 0};
}

}  // namespace ft::gpu
