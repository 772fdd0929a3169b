// Makes a bias ready for TMA, and finds the tiles in which a mask has nothing to add.
#pragma once

#include <cuda.h>

#include "cuda/sm90/tiling.h"
#include "gpu/context.h"

namespace ft::sm90 {

// Swaps a bias whose rows TMA cannot read for a copy in scratch memory.
void align_bias(const gpu::Context& context, AttentionProblem& problem);

// All the blocks at work would ask one slice of L2 for a row that the queries share, once for each
// query. So where that is simple, a panel gets only so many copies, which the swizzle spans.
inline constexpr int kSharedRows = 8;

// Of the panels for a pass.
inline int count_bias_rows(const AttentionProblem& p, Tiling tiling) {
  if (tiling.axis == Axis::Keys) return tiling.other_length;
  return p.bias.query_stride ? tiling.length : kSharedRows;
}

CUtensorMap map_of_bias(const AttentionProblem& problem, int rows);

// Of the tiles that a job could visit: the least range that holds all that the bias does not hide,
// and a range in which it is 0, or true, throughout.
struct Survey {
  Span visible, clear;
};

// A bias that the heads share is most often a mask, and costs little to read once more.
bool is_worth_surveying(const AttentionProblem& problem);

// One for each job of each batch entry that has a bias of its own. Null where it is not worth it.
const Survey* survey_bias(const gpu::Context& context, const AttentionProblem& problem,
                          Tiling tiling);

}  // namespace ft::sm90
