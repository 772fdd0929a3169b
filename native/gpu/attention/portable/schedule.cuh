// Which planned tile, of which head, a thread block takes.
#pragma once

#include "gpu/attention/plan.h"

namespace ft::portable {

// Heads go in sections, small enough that what a section streams stays in L2. Within one, blocks go
// tile by tile, so the long tiles of a causal mask start early for all of its heads.
struct Schedule {
  static constexpr uint32_t kCohort = 4;

  gpu::TilePlan plan;
  int heads;

  struct Work {
    int tile, head;
  };

  int64_t blocks() const { return int64_t(plan.count) * heads; }

  FT_DEVICE Work work(uint32_t block) const {
    const uint32_t first_head = block / plan.count / kCohort * kCohort;
    const uint32_t members = lesser(heads - first_head, kCohort);
    const uint32_t place = block - first_head * plan.count;
    return {int(place / members), int(first_head + place % members)};
  }
};

}  // namespace ft::portable
