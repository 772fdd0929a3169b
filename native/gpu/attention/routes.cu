#include "common/mods.h"
#include "gpu/attention/routes.h"
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

struct Router : RouteOptions {
  TilePlan plan;
  BlockTable blocks;  // It has no `kinds` without a mask mod.
  int64_t count;      // Of routes: one for each planned tile, for each head that has its own.
  int32_t room;       // For the stops of one.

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
};

// A warp to a route. `copies` is where `sort_routes` will put them, and may be `tiles`.
__global__ void list_stops(const FT_GRID_CONSTANT Router router, int32_t* all_stops,
                           RoutedTile* tiles, RoutedTile* copies) {
  const int64_t index = thread_index() / kWarpSize;
  if (index >= router.count) return;
  const int lane = threadIdx.x % kWarpSize, head = index / router.plan.count;
  int32_t* const stops = all_stops + index * router.room;
  RoutedTile tile{router.plan.tiles[index % router.plan.count], stops, 0};

  const Span others = tile.visible.tiles(router.other_length);
  for (int32_t first = others.begin; first < others.end; first += kWarpSize) {
    const int32_t other = first + lane;
    const int32_t needs = other < others.end ? router.needs(tile, head, other) : -1;
    const LaneMask visiting = lanes_where(needs >= 0);
    if (needs >= 0)
      stops[tile.stop_count + count_lanes(visiting & ((LaneMask(1) << lane) - 1))] =
          other << Stop::kNeedBits | needs;
    tile.stop_count += count_lanes(visiting);
  }
  if (lane > 0) return;
  if (tile.stop_count == 0) stops[0] = Stop::Mask | Stop::Bounds | Stop::Segments;
  tiles[index] = copies[index] = tile;
}

// A warp to a route, which it ranks among its sequence's. Sequences stay apart, since each streams
// its own tensors through L2.
__global__ void sort_routes(const FT_GRID_CONSTANT Router router, const RoutedTile* tiles,
                            RoutedTile* sorted) {
  const int64_t index = thread_index() / kWarpSize;
  if (index >= router.count || tiles[index].sequence.index < 0) return;
  const RoutedTile tile = tiles[index];
  const Band& band = tile.sequence.band;
  const int32_t place = index % router.plan.count;
  const int32_t own = lesser(tile.position / router.length, place);
  const int32_t positions = router.axis == Axis::Queries ? band.queries : band.keys;
  const int32_t siblings =
      lesser(ceil_div(positions, router.length), router.plan.count - place + own);

  int32_t rank = 0;
  for (int32_t other = threadIdx.x % kWarpSize; other < siblings; other += kWarpSize) {
    const int32_t longer = tiles[index - own + other].stop_count - tile.stop_count;
    rank += longer == 0 ? other < own : (longer > 0) == (router.order == Router::LongestFirst);
  }
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) rank += shuffle_xor(rank, lanes);
  if (threadIdx.x % kWarpSize == 0) sorted[index - own + rank] = tile;
}

}  // namespace

Routes route_tiles(const Context& context, const AttentionProblem& problem, const TilePlan& plan,
                   const RouteOptions& options) {
  const BlockTable& blocks = problem.mods->blocks;
  const int32_t heads = blocks.heads > 1 ? problem.heads / options.group : 1;
  const int32_t others = options.axis == Axis::Queries ? problem.keys : problem.queries;
  const Router router{options, plan, blocks, int64_t(heads) * plan.count,
                      ceil_div(others, options.other_length)};
  const bool sorts = options.order != RouteOptions::ByPosition;
  RoutedTile* const tiles = context.scratch.take<RoutedTile>(router.count * (1 + sorts));
  RoutedTile* const sorted = tiles + router.count * sorts;
  const Grid grid = thread_for_each(router.count * kWarpSize);
  launch(context, list_stops, grid, router,
         context.scratch.take<int32_t>(router.count * router.room), tiles, sorted);
  if (sorts) launch(context, sort_routes, grid, router, tiles, sorted);
  return {sorted, heads > 1 ? plan.count : 0};
}

}  // namespace ft::gpu
