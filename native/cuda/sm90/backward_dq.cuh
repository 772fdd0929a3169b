// dQ in the pass over keys. It sums over all of a block's keys, so the consumers pool each step's
// dS in shared memory.
//
// Where they can spare the registers, an assistant then makes the products and adds them to the
// sums of query_sums.cuh. The consumers so wait neither for each other nor for global memory.
// Otherwise each of them makes a part.
#pragma once

#include "cuda/sm90/backward_keys.cuh"

namespace ft::sm90 {

struct NoDq {
  static constexpr int kPooledTiles = 0, kAssistants = 0, kHelpers = 0;

  FT_DEVICE void init() {}
};

template <class Shape, class Variant>
struct DqSignals {
  // Two, so that the next dS can be written while this one is read.
  static constexpr int kPooledTiles = 2;
  // A lone consumer has no use for one.
  static constexpr int kAssistants = Shape::kConsumers > 1 &&
                                     (Shape::kDim == 64 || !Variant::kAddsTerms);
  // A tile list has gaps, so mods take no turns.
  static constexpr int kTurns = 3, kHelpers = Variant::kGenerated ? 0 : kTurns;

  Pipe<kPooledTiles> pooled;  // Only for an assistant.
  // A stage for each helper. It is filled once a turn has come, and drained once that is taken.
  Pipe<kTurns, Threads> turns;

  FT_DEVICE void init() {
    pooled.init(Shape::kConsumers * kWarpgroupThreads, 1);
    turns.init(1, kAssistants ? 1 : Shape::kConsumers);
  }
};

// Adds the roles that make dQ.
template <class T, class Shape, class Variant>
struct BackwardWithDq : BackwardOverKeys<T, Shape, Variant, DqSignals<Shape, Variant>> {
  using Base = typename BackwardWithDq::BackwardOverKeys;
  using Base::kHelpers, Base::kKeys, Base::kQueries;
  using typename Base::Job, typename Base::Params, typename Base::Shared;
  using Dq = DqTile<Shape>;
  static constexpr int kAssistantRegisters = Dq::kDims > 80 ? 80 : 72;

  // A warpgroup's way through the steps. Each is `open`, then `start` and `add` for a part at a
  // time, and `close`.
  class DqMaker {
   public:
    FT_DEVICE DqMaker(const Params& params, Shared& shared)
        : params_(params), shared_(shared), turns_(shared.exchange.turns) {}

    FT_DEVICE void open(const Job& job, int head, int tile) {
      head_ = head, tile_ = tile;
      if (!is_in_turn()) return;
      const Turn turn = Turn::of<Shape>(params_.variant.sequence(job).band, job.position, tile);
      turn_ =
          Variant::kGeneral ? Turn{warp_uniform(turn.is_first), warp_uniform(turn.is_last)} : turn;
      turns_.acquire();
    }

    // `await_d_scores` gives the buffer that holds them.
    template <class Await>
    FT_DEVICE void start(typename Dq::Part& dq, int part, const Job& job, int key_stage,
                         Await await_d_scores) {
      turn_.is_last && !turn_.is_first ? sums(job).get(part, dq) : dq.clear();
      const auto& d_scores = shared_.d_scores.at[await_d_scores()];
      mma_async<Accumulate>(
          dq, d_scores.template rows<kGroupRows>(Dq::first_query(part)),
          shared_.k[key_stage].template panel<Dq::kDims>(Dq::first_dim(part) / Dq::kPanel));
    }

    FT_DEVICE void add(typename Dq::Part& dq, int part, const Job& job) {
      if (turn_.is_last) {
        Dq::template deliver<T>(part, dq, params_.problem, params_.variant.sequence(job), head_,
                                tile_ * kQueries);
      } else {
        turn_.is_first ? sums(job).put(part, dq) : sums(job).add(part, dq);
      }
    }

    FT_DEVICE void close() {
      if (is_in_turn()) turns_.release();
    }

   private:
    FT_DEVICE bool is_in_turn() const { return kHelpers > 0 && params_.dq.turns; }

    FT_DEVICE Dq& sums(const Job& job) const {
      return params_.dq.tiles[params_.slots.of(params_.variant.sequence(job), head_, tile_)];
    }

    const Params& params_;
    Shared& shared_;
    Reader<DqSignals<Shape, Variant>::kTurns, Threads> turns_;
    Turn turn_{};
    int head_, tile_;
  };

  // A consumer's end of the pool.
  class Pool {
   public:
    FT_DEVICE Pool(const Params& params, Shared& shared, int group)
        : group_(group),
          transposer_(shared.d_scores.at[0], group),
          writer_(shared.exchange.pooled),
          maker_(params, shared) {}

    // `start_dk` issues the step's last product, which covers this work.
    template <class Start>
    FT_DEVICE void share(const Fragments<T, kQueries>& d_scores, const Job& job, int head, int tile,
                         int key_stage, Start start_dk) {
      if constexpr (Base::kAssistants > 0) {
        start_dk();
        transposer_.store(writer_.acquire(), d_scores);
        publish_to_async();
        writer_.commit_stores();
      } else {
        static_assert(Dq::kParts == Base::kConsumers, "each consumer makes a part");
        transposer_.store(buffer_ ^= 1, d_scores);
        publish_to_async();
        maker_.open(job, head, tile);
        typename Dq::Part dq;
        maker_.start(dq, group_, job, key_stage, [&] {
          return barrier_sync(1, Base::kConsumers * kWarpgroupThreads), buffer_;
        });
        start_dk();
        finish<1>(dq);
        maker_.add(dq, group_, job);
        maker_.close();
      }
    }

   private:
    const int group_;
    const Transposer<T, kQueries, kKeys> transposer_;
    Writer<DqSignals<Shape, Variant>::kPooledTiles, TensorCores> writer_;
    DqMaker maker_;
    int buffer_ = 0;
  };

  static FT_DEVICE void assist(const Params& params, Shared& shared) {
    Reader pooled(shared.exchange.pooled);
    DqMaker maker(params, shared);
    for (JobReader work(shared.work); work.next(); work.release()) {
      const auto& job = work.job();
#pragma unroll 1
      for (QueryWalk at = Base::walk_of(params, job); at.goes_on(); at.advance()) {
        maker.open(job, at.head, job.tile_at(at.step));
#pragma unroll 1
        for (int part = 0; part < Dq::kParts; ++part) {
          typename Dq::Part dq;
          maker.start(dq, part, job, work.stage(), [&] { return pooled.acquire(); });
          finish(dq);
          if (part == Dq::kParts - 1) pooled.release();
          maker.add(dq, part, job);
        }
        maker.close();
      }
    }
  }

  // Waiting for a turn and passing it on each take most of a step. So the helpers do both, a step
  // each, and the warpgroups only meet them in shared memory.
  static FT_DEVICE void help(const Params& params, Shared& shared, int helper) {
    auto& pipe = shared.exchange.turns;
    uint32_t parity = 0;
    int steps_of_others = helper;
    for (JobReader work(shared.work); work.next();) {
      const auto& job = work.job();
      work.release();
      if (!params.dq.turns) continue;
#pragma unroll 1
      for (QueryWalk at = Base::walk_of(params, job); at.goes_on(); at.advance()) {
        if (steps_of_others-- > 0) continue;
        const Sequence& sequence = params.variant.sequence(job);
        const Turn turn = Turn::of<Shape>(sequence.band, job.position, at.step);
        int& reached = params.dq.turns[params.slots.of(sequence, at.head, at.step)];
        if (elect_lane()) {
          while (!turn.is_first && load_and_acquire(reached) < job.position) continue;
          pipe.filled[helper].arrive();
          pipe.drained[helper].wait(parity);
          if (!turn.is_last) raise_and_release(reached, job.position + kKeys);
        }
        gpu::sync_warp();
        parity ^= 1, steps_of_others = kHelpers - 1;
      }
    }
  }
};

template <class T, class Shape, class Variant>
struct BackwardWithoutDq : BackwardOverKeys<T, Shape, Variant, NoDq> {
  struct Pool {
    template <class Params, class Shared>
    FT_DEVICE Pool(const Params&, Shared&, int) {}

    template <class Job, class Start>
    FT_DEVICE void share(const Fragments<T, Shape::kQueries>&, const Job&, int, int, int,
                         Start start_dk) {
      start_dk();
    }
  };
};

}  // namespace ft::sm90
