// An estimate of a pass's time, which says how many parts to cut its jobs into. It goes by the
// tensors' sizes and the band alone, so that the host reads nothing.
#pragma once

#include "common/attention.h"

namespace ft::gpu {

// Of an L2 of 40 or 50 MB, what one section of heads may stream.
inline constexpr int64_t kSectionBytes = 32 << 20;

// A kernel's tile of scores, and how fast it works through it.
struct Pace {
  // A multiprocessor's operations in a microsecond, roughly: with wgmma, with a warp's 16-bit
  // products, and in float32.
  static constexpr double kWarpgroupProducts = 4.5e6, kWarpProducts = 2e6, kFloatProducts = 0.4e6;

  int queries, keys, dims;
  double operations;

  // The microseconds of a step with so many products.
  double step(int products) const { return 2. * products * queries * keys * dims / operations; }
};

double key_and_value_bytes(const AttentionProblem& problem);

// How many jobs share the keys of each tile of queries.
int count_key_shares(const AttentionForward& problem, const Pace& pace, int multiprocessors);

// How many share the query heads of each tile of keys. It divides the group's size.
int count_group_shares(const AttentionBackward& problem, const Pace& pace, int multiprocessors);

}  // namespace ft::gpu
