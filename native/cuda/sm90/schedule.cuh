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
  FT_DEVICE uint32_t claim() const {
    const uint32_t given = is_chained ? 0 : gridDim.x;
    return given + atomicInc(counter, total - given + gridDim.x - 1);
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

// The producer's walk over its share of the jobs.
template <class Variant, int kStages>
class JobWriter : Writer<kStages, Threads> {
 public:
  using Job = typename Variant::Job;
  using Writer<kStages, Threads>::commit;
  int stage, slot;
  Ticket ticket;

  FT_DEVICE JobWriter(const Schedule& schedule, const Variant& variant,
                      WorkPipe<Job, kStages>& pipe)
      : Writer<kStages, Threads>(pipe),
        schedule_(schedule),
        variant_(variant),
        jobs_(pipe.jobs),
        has_claim_(!schedule.is_chained) {}

  // Tells the consumers of the next job, or that there is none.
  FT_DEVICE bool next() {
    do {
      claim();
      has_claim_ = false;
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

  FT_DEVICE const Job& job() const { return *job_; }

  // Call this near a job's end to hide the atomic's latency. Any sooner would cost balance.
  FT_DEVICE void claim() {
    if (!has_claim_) claimed_ = schedule_.claim();
    has_claim_ = true;
  }

 private:
  const Schedule& schedule_;
  const Variant& variant_;
  Job *jobs_, *job_;
  uint32_t claimed_ = blockIdx.x;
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
