// The backward pass over keys. A tile of keys and values stays resident while queries and their
// gradients stream past it, from every query head of its group, so dK and dV need no atomics.
//
// Scores are held transposed, keys down, which leaves P and dS in registers as the left operands of
// dV = P' dO and dK = dS' Q. This file has the loads; the two kernels beside it do the arithmetic.
#pragma once

#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/softmax.cuh"
#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

// What the pass needs to know of each query of a tile. A padding row's `lse` is +infinity.
template <int kQueries>
struct alignas(16) RowStatistics {
  float lse[kQueries];  // In base 2.
  float delta[kQueries];
};

// scores <- exp2(scores * scale - lse), then narrowed.
template <class T, int kQueries>
FT_DEVICE void recompute_weights(Fragments<T, kQueries>& weights, Accumulator<kQueries>& scores,
                                 const RowStatistics<kQueries>& statistics, float scale) {
  const float2* lse = reinterpret_cast<const float2*>(statistics.lse + thread_column());
  scores.each([&](float& score, int, int column) {
    const float2 pair = lse[column / 2];
    score = exp2_approx(fmaf(score, scale, -(column % 2 ? pair.y : pair.x)));
  });
  narrow(weights, scores);
}

// dS = P (dP - delta). Taking P from its 16-bit form frees the registers of its float form early.
template <class T, int kQueries>
FT_DEVICE void differentiate_softmax(Fragments<T, kQueries>& d_scores,
                                     const Fragments<T, kQueries>& weights,
                                     const Accumulator<kQueries>& d_weights,
                                     const RowStatistics<kQueries>& statistics) {
  const float2* deltas = reinterpret_cast<const float2*>(statistics.delta + thread_column());
#pragma unroll
  for (int i = 0; i < weights.kCount; ++i) {
    const float2 weight = unpack<T>(weights.pairs[i]),
                 delta = deltas[d_weights.column_of(2 * i) / 2];
    d_scores.pairs[i] = pack<T>(weight.x * (d_weights.values[2 * i] - delta.x),
                                weight.y * (d_weights.values[2 * i + 1] - delta.y));
  }
}

// `Exchange` is the shared memory through which a kernel's two warpgroups work together.
template <class T, class Shape, class Variant, class Exchange>
struct BackwardOverKeys {
  static constexpr int kConsumers = 2, kDim = Shape::kDim;
  static constexpr int kQueries = Shape::kQueries, kKeys = Shape::kKeys;

  struct Params {
    CUtensorMap q, k, v, d_out;
    AttentionBackward problem;
    Variant variant;
    Schedule schedule;
    int group_size, query_tiles;
    const RowStatistics<kQueries>* statistics;  // By `tile_index`.
    void* dq_sums;                              // Likewise, for the kernel that makes dQ.

    FT_DEVICE int tile_index(int batch, int head, int tile) const {
      return (batch * problem.heads + head) * query_tiles + tile;
    }
  };

  struct Shared {
    SharedTile<T, kKeys, kDim> k[Shape::kResidentStages], v[Shape::kResidentStages];
    SharedTile<T, kQueries, kDim> q[Shape::kStages], d_out[Shape::kStages];
    Exchange exchange;
    RowStatistics<kQueries> statistics[Shape::kStages];
    WorkPipe<Shape::kResidentStages> work;
    Pipe<Shape::kStages> queries;

    FT_DEVICE void init() {
      work.init(1, 4 * kConsumers);
      queries.init(1, 4 * kConsumers);
      exchange.init();
    }
  };

  // Calls visit(query head, query tile) in the order that producer and consumers both follow.
  template <class Visitor>
  static FT_DEVICE void each_query_tile(const Params& params, Corner keys, Visitor visit) {
    const Span tiles = params.variant.query_tiles(keys, kKeys, kQueries);
    const int first_head = keys.head * params.group_size;
#pragma unroll 1
    for (int head = first_head; head < first_head + params.group_size; ++head) {
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) visit(head, tile);
    }
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    Writer queries(shared.queries);
    for (Postings work(params.schedule, shared.work); work.next();) {
      const Corner keys = work.corner;
      Barrier& ready = work.commit(2 * sizeof(shared.k[0]));
      shared.k[work.stage].load(params.k, keys, ready);
      shared.v[work.stage].load(params.v, keys, ready);
      each_query_tile(params, keys, [&](int head, int tile) {
        const int stage = queries.acquire();
        Barrier& filled = queries.commit(2 * sizeof(shared.q[0]) + sizeof(shared.statistics[0]));
        shared.q[stage].load(params.q, {keys.batch, head, tile * kQueries}, filled);
        shared.d_out[stage].load(params.d_out, {keys.batch, head, tile * kQueries}, filled);
        load_bulk(shared.statistics[stage],
                  params.statistics[params.tile_index(keys.batch, head, tile)], filled);
      });
    }
  }
};

}  // namespace ft::sm90
