// Kernels are persistent: each block's producer claims tiles until none is left, and posts each one
// to its consumers along with the data that stays resident while they work on it.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

// The order of work. Heads come in cohorts whose streamed tensors fit L2 together. Within a cohort
// the longest tiles of all its heads go first, which leaves short ones to even out the end.
struct Schedule {
  uint32_t* counter;
  uint32_t total;                 // batch * heads * tiles
  uint32_t heads, tiles;          // Of one batch entry; of one head.
  uint32_t cohort, first_cohort;  // In heads. The odd one goes first, where it costs no balance.
  int tile_length;
  bool last_first;

  // There is one claim for each tile, so the last claim of a launch wraps the counter back to 0.
  FT_DEVICE uint32_t claim() const { return gridDim.x + atomicInc(counter, total - 1); }

  FT_DEVICE Corner locate(uint32_t index) const {
    const uint32_t slot = index / tiles;
    const bool opening = slot < first_cohort;
    const uint32_t size = opening ? first_cohort : cohort;
    const uint32_t base = opening ? 0 : slot - (slot - first_cohort) % cohort;
    const uint32_t within = index - base * tiles;
    const uint32_t head = base + within % size, rank = within / size;
    return {int(head / heads), int(head % heads),
            int(last_first ? tiles - 1 - rank : rank) * tile_length};
  }
};

// The pipe for a tile's resident data, which also says which tile that is.
template <int kStages>
struct WorkPipe : Pipe<kStages> {
  Corner corners[kStages];
};

// The producer's walk over its share of the tiles.
template <int kStages>
class Postings {
 public:
  Corner corner;
  int stage;

  FT_DEVICE Postings(const Schedule& schedule, WorkPipe<kStages>& pipe)
      : schedule_(schedule), pipe_(pipe), writer_(pipe) {}

  // Tells the consumers of the next tile, or that there is none.
  FT_DEVICE bool next() {
    claim();
    const bool more = claimed_ < schedule_.total;
    corner = more ? schedule_.locate(claimed_) : Corner{-1, 0, 0};
    has_claim_ = false;
    stage = writer_.acquire();
    pipe_.corners[stage] = corner;
    if (!more) writer_.commit(0);
    return more;
  }

  FT_DEVICE Barrier& commit(uint32_t resident_bytes) { return writer_.commit(resident_bytes); }

  // Call this near a tile's end to hide the atomic's latency. Any sooner would cost balance.
  FT_DEVICE void claim() {
    if (!has_claim_) claimed_ = schedule_.claim();
    has_claim_ = true;
  }

 private:
  const Schedule& schedule_;
  WorkPipe<kStages>& pipe_;
  Writer<kStages> writer_;
  uint32_t claimed_ = blockIdx.x;
  bool has_claim_ = true;
};

// A consumer's view of the same walk.
template <int kStages>
struct Work : Reader<kStages> {
  Corner corner;

  FT_DEVICE explicit Work(WorkPipe<kStages>& pipe) : Reader<kStages>(pipe) {}

  FT_DEVICE bool next() {
    const Corner& posted = static_cast<WorkPipe<kStages>&>(this->pipe_).corners[this->acquire()];
    corner = {warp_uniform(posted.batch), warp_uniform(posted.head), warp_uniform(posted.position)};
    return corner.batch >= 0;
  }
};

}  // namespace ft::sm90
