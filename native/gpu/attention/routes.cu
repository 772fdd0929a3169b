#include "common/mods.h"
#include "gpu/attention/planner.cuh"
#include "gpu/attention/routes.h"

namespace ft::gpu {
namespace {

struct Router : RouteOptions {
  Planner planner;
  BlockTable blocks;  // It has no `kinds` without a mask mod.
  int64_t count;      // Of routes: one for each planned tile, for each head that has its own.
  int32_t room;       // For the stops of one.
  int32_t* all_stops;
  RoutedTile *tiles, *sorted;  // They are the same where the order is ByPosition.
  bool sorts_at_once;          // In the kernel that lists them, which is then one block.

  // Negative where there is nothing to visit.
  FT_DEVICE int32_t needs(const PlannedTile& tile, int32_t head, int32_t other_tile) const {
    const Band& band = tile.sequence.band;
    const Span own{tile.position, tile.position + length};
    const Span other{other_tile * other_length, (other_tile + 1) * other_length};
    const Span queries = axis == Axis::Queries ? own : other;
    const Span keys = axis == Axis::Queries ? other : own;
    const BlockTable::Kind kind =
        blocks.kinds ? blocks.kind_of(tile.sequence, {head * group, (head + 1) * group},
                                      {queries.begin, lesser(queries.end, band.queries)},
                                      {keys.begin, lesser(keys.end, band.keys)})
                     : BlockTable::Full;
    if (kind == BlockTable::Empty) return -1;
    const bool is_inside = band.covers(queries, keys) && queries.end <= band.queries;
    const bool is_unmixed = tile.unmixed.begin <= other.begin && other.end <= tile.unmixed.end;
    return (kind == BlockTable::Full ? 0 : Stop::Mask) | (is_inside ? 0 : Stop::Bounds) |
           (is_unmixed ? 0 : Stop::Segments);
  }

  // A warp calls this together, and likewise `sort`.
  FT_DEVICE void list_stops(int64_t index) const {
    const int lane = threadIdx.x % kWarpSize, head = index / planner.count;
    int32_t* const stops = all_stops + index * room;
    RoutedTile tile{planner.tile(index % planner.count), stops, 0};

    const Span others = tile.visible.tiles(other_length);
    for (int32_t first = others.begin; first < others.end; first += kWarpSize) {
      const int32_t other = first + lane;
      const int32_t needed = other < others.end ? needs(tile, head, other) : -1;
      const LaneMask visiting = lanes_where(needed >= 0);
      if (needed >= 0)
        stops[tile.stop_count + count_lanes(visiting & ((LaneMask(1) << lane) - 1))] =
            other << Stop::kNeedBits | needed;
      tile.stop_count += count_lanes(visiting);
    }
    if (lane > 0) return;
    if (tile.stop_count == 0) stops[0] = Stop::Mask | Stop::Bounds | Stop::Segments;
    tiles[index] = sorted[index] = tile;
  }

  // Ranks a route among its sequence's. Sequences stay apart, since each streams its own tensors
  // through L2.
  FT_DEVICE void sort(int64_t index) const {
    const RoutedTile tile = tiles[index];
    if (tile.sequence.index < 0) return;
    const int32_t place = index % planner.count;
    const int32_t own = lesser(tile.position / length, place);
    const int32_t siblings =
        lesser(ceil_div(planner.positions(tile.sequence), length), planner.count - place + own);

    int32_t rank = 0;
    for (int32_t other = threadIdx.x % kWarpSize; other < siblings; other += kWarpSize) {
      const int32_t longer = tiles[index - own + other].stop_count - tile.stop_count;
      rank += longer == 0 ? other < own : (longer > 0) == (order == LongestFirst);
    }
    rank = across_warp(rank, [](int32_t a, int32_t b) { return a + b; });
    if (threadIdx.x % kWarpSize == 0) sorted[index - own + rank] = tile;
  }
};

constexpr int kMostThreads = 1024;

// A warp to a route. Both kernels wait before they admit the next, so that whatever wrote a mod's
// tables has ended by then: the compiler may move a read-only load ahead of that kernel's own wait.
__global__ void __launch_bounds__(kMostThreads) list_routes(const FT_GRID_CONSTANT Router router) {
  await_last_kernel();
  admit_next_kernel();
  const int64_t index = thread_index() / kWarpSize;
  if (index >= router.count) return;
  router.list_stops(index);
  if (!router.sorts_at_once) return;
  __syncthreads();
  router.sort(index);
}

__global__ void sort_routes(const FT_GRID_CONSTANT Router router) {
  await_last_kernel();
  admit_next_kernel();
  const int64_t index = thread_index() / kWarpSize;
  if (index < router.count) router.sort(index);
}

}  // namespace

Routes route_tiles(const Context& context, const AttentionProblem& problem,
                   const RouteOptions& options) {
  const Planner planner(context, problem, options.axis, options.length);
  const BlockTable& blocks = problem.mods->blocks;
  const int32_t heads = blocks.heads > 1 ? problem.heads / options.group : 1;
  const int32_t others = options.axis == Axis::Queries ? problem.keys : problem.queries;
  const int64_t count = int64_t(heads) * planner.count, threads = count * kWarpSize;
  const int32_t room = ceil_div(others, options.other_length);
  const bool sorts = options.order != RouteOptions::ByPosition;
  int32_t* const stops = context.scratch.take<int32_t>(count * room);
  RoutedTile* const tiles = context.scratch.take<RoutedTile>(count * (1 + sorts));
  // With few routes a launch costs more than they do.
  const bool at_once = sorts && threads <= kMostThreads;
  const Router router{options, planner, blocks, count, room, stops, tiles, tiles + count * sorts,
                      at_once};
  const Grid grid = at_once ? Grid{count > 0, int(threads)} : thread_for_each(threads);
  launch_early(context, list_routes, grid, router);
  if (sorts && !at_once) launch_early(context, sort_routes, grid, router);
  return {router.sorted, heads > 1 ? planner.count : 0};
}

}  // namespace ft::gpu
