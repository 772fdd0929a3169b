// The backward pass over keys. A tile of keys and values stays resident while queries and their
// gradients stream past it, from every query head of its group, so dK and dV need no atomics.
//
// Scores are held transposed, keys down, which leaves P and dS in registers as the left operands of
// dV = P' dO and dK = dS' Q. This file has the loads; the two kernels beside it do the arithmetic.
#pragma once

#include "cuda/sm90/far_tiles.cuh"
#include "cuda/sm90/weights.cuh"
#include "gpu/attention/tile_lists.h"

namespace ft::sm90 {

// Numbers the query tiles, for the scratch memory that each has. A packed sequence starts a tile of
// its own wherever it begins, so each sequence before it leaves one spare.
template <int kQueries>
struct QuerySlots {
  int heads, per_head, spare_per_sequence;

  explicit QuerySlots(const AttentionProblem& p)
      : heads(p.heads),
        per_head(ceil_div(p.queries, kQueries) + (p.query_offsets ? p.sequences : 0)),
        spare_per_sequence(p.query_offsets != nullptr) {}

  FT_DEVICE int of(const Sequence& s, int head, int tile) const {
    return (s.entry * heads + head) * per_head + s.first_query / kQueries +
           s.index * spare_per_sequence + tile;
  }
};

// `Exchange` is the shared memory through which a kernel's two warpgroups work together.
template <class T, class Shape, class Variant, class Exchange>
struct BackwardOverKeys {
  static constexpr int kConsumers = 2, kDim = Shape::kDim;
  static constexpr int kQueries = Shape::kQueries, kKeys = Shape::kKeys;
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
    void* dq_sums;                              // Likewise, for the kernel that makes dQ.
    FarTiles far_tiles;
  };

  struct Shared {
    SharedTile<T, kKeys, kDim> k[Shape::kResidentStages], v[Shape::kResidentStages];
    SharedTile<T, kQueries, kDim> q[Shape::kStages], d_out[Shape::kStages];
    Exchange exchange;
    RowStatistics<kQueries> statistics[Shape::kStages];
    WorkPipe<Job, Shape::kResidentStages> work;
    Pipe<Shape::kStages, Threads> queries;
    // Of a tile list. The producer passes them on, which spares consumers a load from global
    // memory.
    gpu::ListedTile listed_tiles[Shape::kStages];

    FT_DEVICE void init() {
      work.init(1, kConsumers);
      queries.init(1, kConsumers);
      exchange.init();
    }
  };

  static FT_DEVICE Span steps_of(const Params& params, const Job& job) {
    return params.variant.template steps<Axis::Keys, kKeys, kQueries>(job);
  }

  // Calls visit(query head, step) in the order that producer and consumers both follow.
  template <class Visitor>
  static FT_DEVICE void each_query_tile(const Params& params, const Job& job, Span steps,
                                        Visitor visit) {
#pragma unroll 1
    for (int member = 0; member < params.group_size; ++member) {
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step)
        visit(job.head * params.group_size + member, step);
    }
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer queries(shared.queries);
    for (JobWriter work(params.schedule, variant, shared.work); work.next();) {
      const Job& job = work.job();
      const Box keys = variant.template box<Axis::Keys>(job, job.head / params.problem.key_repeats,
                                                        job.position);
      Barrier& ready = work.commit(2 * sizeof(shared.k[0]));
      shared.k[work.stage].load(params.k, keys, ready);
      shared.v[work.stage].load(params.v, keys, ready);
      each_query_tile(params, job, steps_of(params, job), [&](int head, int step) {
        const int tile = job.tile_at(step), stage = queries.acquire();
        if constexpr (Variant::kGenerated) shared.listed_tiles[stage] = job.listed_at(step);
        const Box box = variant.template box<Axis::Queries>(job, head, tile * kQueries);
        Barrier& filled = queries.commit(2 * sizeof(shared.q[0]) + sizeof(shared.statistics[0]));
        shared.q[stage].load(params.q, box, filled);
        shared.d_out[stage].load(params.d_out, box, filled);
        load_bulk(shared.statistics[stage],
                  params.statistics[params.slots.of(variant.sequence(job), head, tile)], filled);
      });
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
    if constexpr (Variant::kGeneral)
      params.variant.template add_gradients<Axis::Keys>(params.problem, d_weights, job, patch,
                                                        visit);
    weights.narrow_gradient(d_scores, d_weights, params.variant);
  }
};

}  // namespace ft::sm90
