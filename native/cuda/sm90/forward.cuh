// The forward pass. A tile of queries stays resident while keys and values stream past it.
#pragma once

#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/softmax.cuh"
#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant>
struct Forward {
  static constexpr int kConsumers = Shape::kConsumers, kDim = Shape::kDim;
  static constexpr int kQueries = kConsumers * kGroupRows, kKeys = Shape::kKeys;

  struct Params {
    CUtensorMap q, k, v;
    AttentionForward problem;
    Variant variant;
    Schedule schedule;
    int group_size;
  };

  struct Shared {
    SharedTile<T, kQueries, kDim> q[Shape::kResidentStages];
    SharedTile<T, kKeys, kDim> k[Shape::kStages], v[Shape::kStages];
    WorkPipe<Shape::kResidentStages> work;
    Pipe<Shape::kStages> keys, values;

    FT_DEVICE void init() {
      work.init(1, 4 * kConsumers);
      keys.init(1, 4 * kConsumers);
      values.init(1, 4 * kConsumers);
    }
  };

  // Never empty: queries that see nothing take one fully masked tile, and need no path of their
  // own.
  static FT_DEVICE Span visited_tiles(const Params& params, Corner queries) {
    const Span tiles = params.variant.key_tiles(queries, kQueries, kKeys);
    return tiles.empty() ? Span{0, 1} : tiles;
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    Writer keys(shared.keys), values(shared.values);
    for (Postings work(params.schedule, shared.work); work.next();) {
      const Corner queries = work.corner;
      shared.q[work.stage].load(params.q, queries, work.commit(sizeof(shared.q[0])));
      const Span tiles = visited_tiles(params, queries);
      const int kv_head = queries.head / params.group_size;
      const auto corner = [&](int tile) { return Corner{queries.batch, kv_head, tile * kKeys}; };
      // Keys run one tile ahead of values, as the consumers use them.
      keys.load(shared.k, params.k, corner(tiles.end - 1));
#pragma unroll 1
      for (int tile = tiles.end - 1; tile >= tiles.begin; --tile) {
        if (tile > tiles.begin) keys.load(shared.k, params.k, corner(tile - 1));
        if (tile == tiles.begin) work.claim();
        values.load(shared.v, params.v, corner(tile));
      }
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionForward& problem = params.problem;
    Reader keys(shared.keys), values(shared.values);
    Turns<kConsumers> turns(group);

    for (Work work(shared.work); work.next();) {
      const Span tiles = visited_tiles(params, work.corner);
      const Corner rows{work.corner.batch, work.corner.head,
                        work.corner.position + group * kGroupRows};
      const auto queries = shared.q[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      OnlineSoftmax softmax;
      Accumulator<kDim> output;
      Fragments<T, kKeys> weights;

      // Turns a tile's products into weights, and waits for the next keys. That wait also ends a
      // basic block, without which ptxas hoists the wait for the value product above the softmax.
      const auto weigh = [&](Accumulator<kKeys>& scores, int tile) {
        keys.release();
        if (tile == tiles.begin) work.release();
        variant.template modify<QueriesDown>(scores, rows, tile * kKeys);
        const RowPair decay = softmax.absorb(scores, variant.exponent_scale);
        scores.pin();
        if (tile > tiles.begin) keys.acquire();
        return decay;
      };

      Accumulator<kKeys> opening;
      mma_async<Overwrite>(opening, queries, transposed(shared.k[keys.acquire()].all()));
      output.clear();
      finish(opening);
      weigh(opening, tiles.end - 1);
      narrow(weights, opening);

      // `weights` trails `scores` by a tile, so each softmax runs under the last tile's product.
#pragma unroll 1
      for (int tile = tiles.end - 2; tile >= tiles.begin; --tile) {
        Accumulator<kKeys> scores;
        turns.wait();
        mma_async<Overwrite>(scores, queries, transposed(shared.k[keys.stage()].all()));
        mma_async<Accumulate>(output, weights, shared.v[values.acquire()].all());
        turns.pass();
        finish<1>(scores);
        const RowPair decay = weigh(scores, tile);
        finish(output, weights);
        values.release();
        narrow(weights, scores);
        scale_rows(output, decay);
      }

      mma_async<Accumulate>(output, weights, shared.v[values.acquire()].all());
      const auto totals = softmax.totals();
      store_lse(problem, rows, totals.lse);
      finish(output);
      values.release();
      store_rows<T>(problem.out, rows, problem.band.queries, problem.value_dim, output,
                    totals.normaliser);
    }
  }

  // Two lanes of each quad write one row each.
  static FT_DEVICE void store_lse(const AttentionForward& problem, Corner rows, RowPair lse) {
    const int half = lane_index() % 4, position = rows.position + thread_row() + 8 * half;
    if (half >= 2 || position >= problem.band.queries) return;
    problem.lse[problem.row_index(rows.batch, rows.head, position)] =
        half ? lse.half[1] : lse.half[0];
  }
};

}  // namespace ft::sm90
