// dK and dV at head dim 256, where one warpgroup's registers hold only one of them. Both warpgroups
// take the same 64 keys. The first makes P and dV; the second makes dP, takes P from the first, and
// makes dS and dK. Each runs two products a tile, under the other's pointwise work.
#pragma once

#include "cuda/sm90/backward_fused.cuh"

namespace ft::sm90 {

// A thread's weights go to the thread in the same place of the other warpgroup, in register order.
template <int kQueries, bool kWithSlopes>
struct Handover {
  static constexpr int kWords = kQueries / 16, kPooledTiles = 0, kAssistants = 0, kHelpers = 0;
  using Parcel = uint4[kWords][kWarpgroupThreads];

  Parcel parcels[2][1 + kWithSlopes];
  Pipe<2, Threads> pipe;

  FT_DEVICE void init() { pipe.init(kWarpgroupThreads, 1); }

  template <class TileWeights>
  FT_DEVICE void send(Writer<2, Threads>& writer, const TileWeights& weights) {
    const int stage = writer.acquire();
    put(parcels[stage][0], weights.values.words);
    if constexpr (TileWeights::kHasSlopes) put(parcels[stage][1], weights.slopes.words);
    writer.commit_stores();
  }

  template <class TileWeights>
  FT_DEVICE void receive(Reader<2, Threads>& reader, TileWeights& weights) const {
    const int stage = reader.acquire();
    get(weights.values.words, parcels[stage][0]);
    if constexpr (TileWeights::kHasSlopes) get(weights.slopes.words, parcels[stage][1]);
    reader.release();
  }

 private:
  static FT_DEVICE void put(Parcel& parcel, const uint32_t* pairs) {
#pragma unroll
    for (int i = 0; i < kWords; ++i, pairs += 4)
      parcel[i][threadIdx.x % kWarpgroupThreads] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  static FT_DEVICE void get(uint32_t* pairs, const Parcel& parcel) {
#pragma unroll
    for (int i = 0; i < kWords; ++i, pairs += 4) {
      const uint4 word = parcel[i][threadIdx.x % kWarpgroupThreads];
      pairs[0] = word.x, pairs[1] = word.y, pairs[2] = word.z, pairs[3] = word.w;
    }
  }
};

template <class T, class Shape, class Variant>
struct BackwardSplit
    : BackwardOverKeys<T, Shape, Variant, Handover<Shape::kQueries, Variant::kGeneral>> {
  using Base = typename BackwardSplit::BackwardOverKeys;
  using Base::kDim, Base::kKeys, Base::kQueries;
  using typename Base::Params, typename Base::Shared;
  static_assert(kKeys == kGroupRows, "the warpgroups share their keys");

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    const bool makes_dv = group == 0;
    const bool any_far = Base::may_be_far(params);
    Reader queries(shared.queries);
    Reader incoming(shared.exchange.pipe);
    Writer outgoing(shared.exchange.pipe);

    for (JobReader work(shared.work); work.next();) {
      const auto& job = work.job();
      const auto resident = (makes_dv ? shared.k : shared.v)[work.stage()].all();
      Accumulator<kDim> gradient;
      gradient.clear();

#pragma unroll 1
      for (QueryWalk at = Base::walk_of(params, job); at.goes_on(); at.advance()) {
        const int stage = queries.acquire();
        const auto q = shared.q[stage].all(), d_out = shared.d_out[stage].all();
        Accumulator<kQueries> product;  // S or dP.
        Fragments<T, kQueries> factor;  // P or dS.
        typename Base::TileWeights weights;

        mma_async<Overwrite>(product, resident, transposed(makes_dv ? q : d_out));
        auto visit = variant.template visit<Axis::Keys, kQueries>(
            job, at.head, job.position, Base::listed_at(shared, stage, at.step));
        const Patch patch{at.head, job.position, visit.tile * kQueries};
        finish(product);
        if (makes_dv) {
          weights.modify(product, variant, job, patch, visit, shared.statistics[stage], any_far);
          weights.recompute(product, variant, job, patch, visit, shared.statistics[stage]);
          shared.exchange.send(outgoing, weights);
          if constexpr (Variant::kDrops) weights.apply_dropout();
          factor = weights.values;
        } else {
          shared.exchange.receive(incoming, weights);
          Base::differentiate(factor, product, weights, params, job, patch, visit,
                              shared.statistics[stage]);
        }
        mma_async<Accumulate>(gradient, factor, makes_dv ? d_out : q);
        finish(gradient, factor);
        queries.release();
      }
      work.release();

      const float scale = makes_dv ? variant.value_scale(job) : problem.scale;
      store_rows<T, Axis::Keys>(makes_dv ? problem.dv : problem.dk, variant.sequence(job), job.head,
                                job.position, makes_dv ? problem.value_dim : problem.head_dim,
                                gradient, {{scale, scale}});
    }
  }
};

template <class T, class Shape, class Variant, bool kWithDq>
using OverKeysKernel = Conditional<(Shape::kDim > 192), BackwardSplit<T, Shape, Variant>,
                                   BackwardFused<T, Shape, Variant, kWithDq>>;

}  // namespace ft::sm90
