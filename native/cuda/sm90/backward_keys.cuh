// The backward pass over keys. A tile of keys and values stays resident while queries and their
// gradients stream past it, from every query head of its group, so dK and dV need no atomics.
//
// Scores are held transposed, keys down, which leaves P and dS in registers as the left operands of
// dV = P' dO and dK = dS' Q. This file has the loads; the kernels beside it do the arithmetic.
#pragma once

#include "cuda/sm90/bias_ring.cuh"
#include "cuda/sm90/far_tiles.cuh"
#include "cuda/sm90/query_sums.cuh"
#include "cuda/sm90/weights.cuh"
#include "gpu/attention/tile_lists.h"

namespace ft::sm90 {

// The tiles of queries that a job visits, from the last to the first, and each for all the query
// heads of its group. So the jobs of one head reach a tile at much the same time.
struct QueryWalk {
  int first_head, end_head, first_step;
  int head, step;

  FT_DEVICE QueryWalk(int key_head, int group_size, Span steps)
      : first_head(key_head * group_size),
        end_head(first_head + group_size),
        first_step(steps.begin),
        head(first_head),
        step(steps.end - 1) {}

  FT_DEVICE bool goes_on() const { return step >= first_step; }
  FT_DEVICE void advance() {
    if (++head == end_head) head = first_head, --step;
  }
};

// `Exchange` says how a kernel's warps work together: its signals are in shared memory, beside
// kPooledTiles of dS, and it may add an assistant and helpers to the block.
template <class T, class Shape, class Variant, class Exchange>
struct BackwardOverKeys : Roles {
  static constexpr int kBlocks = Shape::kBlocks, kConsumers = Shape::kConsumers;
  static constexpr int kAssistants = Exchange::kAssistants, kHelpers = Exchange::kHelpers;
  static constexpr int kDim = Shape::kDim, kValueDim = Shape::kValueDim;
  static constexpr int kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  using Bias = BiasRing<kQueries, kKeys, Shape::kBiasPanels>;
  using Job = typename Variant::Job;
  using TileWeights = Weights<T, Axis::Keys, kQueries, Variant>;

  struct Params {
    CUtensorMap q, k, v, d_out;
    AttentionBackward problem;
    Variant variant;
    Schedule schedule;
    int group_size;
    QuerySlots<kQueries> slots;
    const RowStatistics<kQueries>* statistics;  // One for each slot.
    QuerySums<Shape> dq;
    FarTiles far_tiles;
  };

  struct Shared {
    SharedTile<T, kKeys, kDim> k[Shape::kResidentStages];
    SharedTile<T, kKeys, kValueDim> v[Shape::kResidentStages];
    SharedTile<T, kQueries, kDim> q[Shape::kStages];
    SharedTile<T, kQueries, kValueDim> d_out[Shape::kStages];
    Optional<SharedTile<T, kQueries, kKeys>, Exchange::kPooledTiles> d_scores;
    typename Bias::Panels bias;
    Exchange exchange;
    RowStatistics<kQueries> statistics[Shape::kStages];
    WorkPipe<Job, Shape::kResidentStages> work;
    Pipe<Shape::kStages, Threads> queries;
    typename Bias::Signals terms;
    // Of a tile list. The producer passes them on, which spares consumers a load from global
    // memory.
    gpu::ListedTile listed_tiles[Shape::kStages];

    FT_DEVICE void init() {
      work.init(1, kConsumers + kAssistants, kHelpers);
      queries.init(1, kConsumers);
      terms.init(1, kConsumers);
      exchange.init();
    }
  };

  static FT_DEVICE Span steps_of(const Params& params, const Job& job) {
    return params.variant.template steps<Axis::Keys, kKeys, kQueries>(job);
  }

  // For whole warps.
  static FT_DEVICE QueryWalk walk_of(const Params& params, const Job& job) {
    return {Variant::kGeneral ? warp_uniform(job.head) : job.head, params.group_size,
            uniform<Variant>(steps_of(params, job))};
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer queries(shared.queries);
    typename Bias::Filler bias(shared.bias, shared.terms);
    for (JobWriter work(params.schedule, variant, shared.work); work.next();) {
      const Job& job = work.job();
      const Box keys = variant.template box<Axis::Keys>(job, job.head / params.problem.key_repeats,
                                                        job.position);
      Barrier& ready = work.commit(sizeof(shared.k[0]) + sizeof(shared.v[0]));
      shared.k[work.stage].load(params.k, keys, ready);
      shared.v[work.stage].load(params.v, keys, ready);
#pragma unroll 1
      for (QueryWalk at(job.head, params.group_size, steps_of(params, job)); at.goes_on();
           at.advance()) {
        const int tile = job.tile_at(at.step), stage = queries.acquire();
        if constexpr (Variant::kGenerated) shared.listed_tiles[stage] = job.listed_at(at.step);
        const Box box = variant.template box<Axis::Queries>(job, at.head, tile * kQueries);
        Barrier& filled = queries.commit(sizeof(shared.q[0]) + sizeof(shared.d_out[0]) +
                                         sizeof(shared.statistics[0]));
        shared.q[stage].load(params.q, box, filled);
        shared.d_out[stage].load(params.d_out, box, filled);
        load_bulk(shared.statistics[stage],
                  params.statistics[params.slots.of(variant.sequence(job), at.head, tile)], filled);
        bias.load(variant, job, at.step, at.head, tile * kQueries, job.position);
      }
    }
  }

  // The general variant has no register to hold the answer, so it always loads each tile's flag.
  static FT_DEVICE bool may_be_far(const Params& params) {
    return Variant::kGeneral || params.far_tiles.any();
  }

  static FT_DEVICE auto listed_at(const Shared& shared, int stage, int step) {
    if constexpr (Variant::kGenerated) {
      return shared.listed_tiles[stage];
    } else {
      return step;
    }
  }

  // From dP to the gradient of the products. Those of a bias or of a mod's tables lie on the way.
  template <class Visit>
  static FT_DEVICE void differentiate(Fragments<T, kQueries>& d_scores,
                                      Accumulator<kQueries>& d_weights, const TileWeights& weights,
                                      const Params& params, const Job& job, Patch patch,
                                      Visit& visit, const RowStatistics<kQueries>& statistics) {
    weights.differentiate(d_weights, params.variant, statistics.delta());
    if constexpr (Variant::kGeneral || Variant::kBiased)
      params.variant.template add_gradients<Axis::Keys>(params.problem, d_weights, job, patch,
                                                        visit);
    weights.narrow_gradient(d_scores, d_weights, params.variant);
  }
};

}  // namespace ft::sm90
