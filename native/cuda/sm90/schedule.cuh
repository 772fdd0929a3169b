// Kernels are persistent: each block's producer claims tiles until none is left, and posts each one
// to its consumers along with the data that stays resident while they work on it.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

// A place in the schedule. The variant turns it into a job.
struct Ticket {
  int batch, head, tile;
  int share = 0;  // Of the tile's keys, in the forward pass.
};

// The order of work. Heads come in sections whose streamed tensors fit L2 together. Within a
// section the longest tiles of all its heads go first, which leaves short ones to even out the end.
struct Schedule {
  uint32_t* counter;
  uint32_t total;  // shares * batch * heads * tiles
  uint32_t batch;
  uint32_t heads, tiles;            // Of one batch entry; of one head.
  uint32_t section, first_section;  // In heads. The odd one goes first, where it costs no balance.
  bool last_first = false;
  // Whether jobs wait for earlier ones. Blocks then claim even their first, so that no job belongs
  // to a block that has not started.
  bool is_chained = false;

  // Each block goes on until a claim fails, and the last claim of all wraps the counter back to 0.
  FT_DEVICE uint32_t claim(uint32_t claimants) const {
    const uint32_t given = is_chained ? 0 : claimants;
    return given + atomicInc(counter, total - given + claimants - 1);
  }

  FT_DEVICE Ticket locate(uint32_t index) const {
    const uint32_t slot = index / tiles;
    const bool opening = slot < first_section;
    const uint32_t size = opening ? first_section : section;
    const uint32_t base = opening ? 0 : slot - (slot - first_section) % section;
    const uint32_t within = index - base * tiles;
    const uint32_t head = base + within % size, rank = within / size;
    const uint32_t entry = head / heads, tile = last_first ? tiles - 1 - rank : rank;
    return {int(entry % batch), int(head % heads), int(tile), int(entry / batch)};
  }
};

// The pipe for a job's resident data, which also says what the job is. Consumers go on reading a
// job after they have released its stage, so there are more slots for jobs than stages.
template <class Job, int kStages>
struct WorkPipe : Pipe<kStages, Threads> {
  static constexpr int kSlots = 2 * kStages;

  Job jobs[kSlots];
};

// A block on its own makes its own claims.
template <bool kInPairs>
struct Claims {
  FT_DEVICE void init() {}
};

// The first block of a pair claims for both, and passes each claim on. The pipes keep it fewer than
// kSlots ahead.
template <>
struct Claims<true> {
  static constexpr int kSlots = 8;
  Barrier sent[kSlots];
  uint32_t claims[kSlots];

  FT_DEVICE void init() {
    for (Barrier& barrier : sent) barrier.init(1);
  }

  FT_DEVICE uint32_t share(uint32_t turn, uint32_t claim) {
    const int slot = turn % kSlots;
    if (place_in_pair() == 0) return send_to_block(claims[slot], claim, sent[slot], 1), claim;
    sent[slot].arrive_expecting(sizeof(claim));
    sent[slot].wait(turn / kSlots % 2);
    return claims[slot];
  }
};

// The producer's walk over its share of the jobs.
template <class Variant, int kStages, bool kInPairs = false>
class JobWriter : Writer<kStages, Threads> {
 public:
  using Job = typename Variant::Job;
  using Writer<kStages, Threads>::commit;
  int stage, slot;
  Ticket ticket;

  FT_DEVICE JobWriter(const Schedule& schedule, const Variant& variant,
                      WorkPipe<Job, kStages>& pipe, Claims<kInPairs>* pair = nullptr)
      : Writer<kStages, Threads>(pipe),
        schedule_(schedule),
        variant_(variant),
        jobs_(pipe.jobs),
        pair_(pair),
        has_claim_(!schedule.is_chained) {}

  // Tells the consumers of the next job, or that there is none.
  FT_DEVICE bool next() {
    do {
      claim();
      has_claim_ = false;
      if constexpr (kInPairs) claimed_ = pair_->share(this->steps_, claimed_);
      ticket = schedule_.locate(claimed_);
    } while (claimed_ < schedule_.total && !variant_.has_work(ticket));

    const bool more = claimed_ < schedule_.total;
    stage = this->acquire();
    slot = this->steps_ % (2 * kStages);
    job_ = jobs_ + slot;
    if (more) return *job_ = variant_.job(ticket), true;
    job_->head = -1;
    commit(0);
    return false;
  }

  FT_DEVICE Job& job() const { return *job_; }

  // Call this near a job's end to hide the atomic's latency. Any sooner would cost balance.
  FT_DEVICE void claim() {
    if (!has_claim_ && (!kInPairs || place_in_pair() == 0))
      claimed_ = schedule_.claim(gridDim.x >> kInPairs);
    has_claim_ = true;
  }

 private:
  const Schedule& schedule_;
  const Variant& variant_;
  Job *jobs_, *job_;
  Claims<kInPairs>* pair_;
  uint32_t claimed_ = blockIdx.x >> kInPairs;
  bool has_claim_;
};

// A consumer's view of the same walk.
template <class Job, int kStages>
class JobReader : public Reader<kStages, Threads> {
 public:
  FT_DEVICE explicit JobReader(WorkPipe<Job, kStages>& pipe)
      : Reader<kStages, Threads>(pipe), jobs_(pipe.jobs) {}

  FT_DEVICE bool next() {
    this->acquire();
    return warp_uniform(posted().head) >= 0;
  }

  // Call these before `release`.
  FT_DEVICE int slot() const { return this->steps_ % (2 * kStages); }
  FT_DEVICE decltype(auto) job() const { return posted().for_warp(); }

 private:
  FT_DEVICE const Job& posted() const { return jobs_[slot()]; }

  const Job* jobs_;
};

}  // namespace ft::sm90
