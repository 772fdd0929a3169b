// Where sequences are ragged or segmented, which tiles exist and what each can see is in device
// memory. A small kernel works it out ahead of the main one, so the host never has to read it.
#pragma once

#include "common/attention.h"

namespace ft::gpu {

struct Context;

// A tile of queries or of keys, for every head. Positions count from its sequence's start.
struct alignas(16) PlannedTile {
  Sequence sequence;  // An `index` of -1 marks a spare entry, which has no work.
  int32_t position;
  // On the other axis: the least range that holds all that the tile sees, by band and by segments;
  Span visible;
  // and a range in which every position is in the same segment as all of the tile's, so that
  // segments need no test there. Without segments it is everything.
  Span unmixed;

  // A kernel walks these, each of which is a tile of `length` on the other axis.
  FT_INLINE Span steps(int length) const { return visible.tiles(length); }
  FT_INLINE int tile_at(int step) const { return step; }
};

struct TilePlan {
  const PlannedTile* tiles;  // Those of one sequence are together, in order of position.
  int32_t count;             // Spare entries, which come last, included.
};

enum class Axis { Queries, Keys };

// Cuts each sequence's queries or keys into tiles of `length`, a multiple of 16. It serves any
// problem.
TilePlan plan_tiles(const Context& context, const AttentionProblem& problem, Axis axis, int length);

// The same with no `tiles`, for a kernel that finds them in its tile lists.
TilePlan bare_plan(const AttentionProblem& problem, Axis axis, int length);

}  // namespace ft::gpu
