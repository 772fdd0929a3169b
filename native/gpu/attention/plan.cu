#include "gpu/attention/planner.cuh"

namespace ft::gpu {
namespace {

// counts[s] <- how many tiles sequence s has.
__global__ void count_tiles(const FT_GRID_CONSTANT Planner planner, int32_t* counts) {
  const int64_t index = thread_index();
  if (index < planner.problem.sequences)
    counts[index] = ceil_div(planner.positions(planner.problem.sequence(index)), planner.length);
}

// A warp to a tile.
__global__ void describe_tiles(const FT_GRID_CONSTANT Planner planner, PlannedTile* tiles) {
  const int64_t index = thread_index() / kWarpSize;
  if (index >= planner.count) return;
  const PlannedTile tile = planner.tile(index);
  if (threadIdx.x % kWarpSize == 0) tiles[index] = tile;
}

}  // namespace

TilePlan bare_plan(const AttentionProblem& problem, Axis axis, int length) {
  const int64_t even = ceil_div(axis == Axis::Queries ? problem.queries : problem.keys, length);
  const int64_t count = problem.query_offsets ? even + problem.sequences : even * problem.sequences;
  require(count <= INT32_MAX, "fewer than 2^31 attention tiles");
  return {nullptr, int32_t(count)};
}

Planner::Planner(const Context& context, const AttentionProblem& problem, Axis axis, int length)
    : problem(problem),
      axis(axis),
      length(length),
      count(bare_plan(problem, axis, length).count),
      ends(nullptr) {
  if (!problem.query_offsets && !(axis == Axis::Keys && problem.is_ragged())) return;
  const int64_t sequences = problem.sequences;
  int32_t *const counts = context.scratch.take<int32_t>(2 * sequences), *sums = counts + sequences;
  launch(context, count_tiles, thread_for_each(sequences), *this, counts);
  run(context,
      Cumsum{{{{counts, DType::Int32}, {0, 1, 0}}, 1, sequences, 1}, {sums, DType::Int32}, false});
  ends = sums;
}

TilePlan plan_tiles(const Context& context, const AttentionProblem& problem, Axis axis,
                    int length) {
  const Planner planner(context, problem, axis, length);
  PlannedTile* tiles = context.scratch.take<PlannedTile>(planner.count);
  launch(context, describe_tiles, thread_for_each(int64_t(planner.count) * kWarpSize), planner,
         tiles);
  return {tiles, planner.count};
}

}  // namespace ft::gpu
