// An estimate of a pass's time, which chooses its tiles, how many parts to cut its jobs into, and
// their order. It goes by the tensors' sizes and the band alone, so that the host reads nothing.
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
  int blocks = 1;               // That share those operations.
  double steps_around_job = 2;  // What its first loads and its stores cost.

  // The microseconds of a step with so many products.
  double step(int products) const {
    return 2. * products * queries * keys * dims * blocks / operations;
  }
};

double key_and_value_bytes(const AttentionProblem& problem);

// How many jobs share the keys of each tile of queries.
int count_key_shares(const AttentionForward& problem, const Pace& pace, int multiprocessors);

// Whether the forward pass is clearly faster in one kernel than in the `usual` one.
bool is_faster(const AttentionForward& problem, const Pace& other, const Pace& usual,
               int multiprocessors);

// How many share the query heads of each tile of keys. It divides the group's size.
int count_group_shares(const AttentionBackward& problem, const Pace& pace, int multiprocessors);

// Whether the tiles of keys had better add to dQ in turn, which spares two passes over its sums,
// but has them wait for each other.
bool turns_pay(const AttentionBackward& problem, const Pace& pace, int multiprocessors);

// How many key heads then go in a section.
int count_chained_heads(const AttentionBackward& problem, const Pace& pace);

}  // namespace ft::gpu
