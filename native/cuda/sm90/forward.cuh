// The forward pass. A tile of queries stays resident while keys and values stream past it.
#pragma once

#include "cuda/sm90/softmax.cuh"
#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant>
struct Forward {
  static constexpr int kConsumers = Shape::kConsumers, kDim = Shape::kDim;
  static constexpr int kQueries = kConsumers * kGroupRows, kKeys = Shape::kKeys;
  using Job = typename Variant::Job;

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
    WorkPipe<Job, Shape::kResidentStages> work;
    Pipe<Shape::kStages> keys, values;

    FT_DEVICE void init() {
      work.init(1, kConsumers);
      keys.init(1, kConsumers);
      values.init(1, kConsumers);
    }
  };

  // Never empty: queries that see nothing take one fully masked tile, and need no path of their
  // own.
  static FT_DEVICE Span visited_tiles(const Params& params, const Job& job) {
    const Span tiles = params.variant.template visible<Axis::Queries, kQueries>(job).tiles(kKeys);
    return tiles.empty() ? Span{0, 1} : tiles;
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer keys(shared.keys), values(shared.values);
    for (Postings work(params.schedule, variant, shared.work); work.next();) {
      const Job& job = work.job();
      const Box queries = variant.template box<Axis::Queries>(job, job.head, job.position);
      shared.q[work.stage].load(params.q, queries, work.commit(sizeof(shared.q[0])));
      const Span tiles = visited_tiles(params, job);
      Box box = variant.template box<Axis::Keys>(job, job.head / params.group_size,
                                                 (tiles.end - 1) * kKeys);
      // Keys run one tile ahead of values, as the consumers use them.
      keys.load(shared.k, params.k, box);
#pragma unroll 1
      for (int left = tiles.size(); left > 0; --left) {
        const Box trailing = box;
        box.position -= kKeys;
        left > 1 ? keys.load(shared.k, params.k, box) : work.claim();
        values.load(shared.v, params.v, trailing);
      }
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionForward& problem = params.problem;
    Reader keys(shared.keys), values(shared.values);
    Turns<kConsumers> turns(group);

    for (Work work(shared.work); work.next();) {
      const auto& job = work.job();
      const Span tiles = uniform<Variant>(visited_tiles(params, job));
      const int first_query = job.position + group * kGroupRows;
      const auto queries = shared.q[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      OnlineSoftmax softmax(variant.sink(job.head));
      Accumulator<kDim> output;
      Fragments<T, kKeys> weights;

      // Turns a tile's products into weights, and waits for the next keys. That wait also ends a
      // basic block, without which ptxas hoists the wait for the value product above the softmax.
      const auto weigh = [&](Accumulator<kKeys>& scores, int tile) {
        keys.release();
        if (tile == tiles.begin) work.release();
        const Patch patch{job.head, first_query, tile * kKeys};
        variant.template modify<Axis::Queries>(scores, job, patch);
        const RowPair decay = softmax.absorb(scores, variant.exponent_scale);
        if constexpr (Variant::kGeneral) {
          variant.template each_dropped<Axis::Queries>(scores, job, patch,
                                                       [](float& weight) { weight = 0.f; });
        }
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
      const auto totals = softmax.totals(variant.keep_scale());
      store_lse(problem, variant.sequence(job), job.head, first_query, totals.lse);
      finish(output);
      values.release();
      store_rows<T, Axis::Queries>(problem.out, variant.sequence(job), job.head, first_query,
                                   problem.value_dim, output, totals.normaliser);
    }
  }

  // Two lanes of each quad write one row each.
  static FT_DEVICE void store_lse(const AttentionForward& problem, const Sequence& sequence,
                                  int head, int first_query, RowPair lse) {
    const int half = lane_index() % 4, position = first_query + thread_row() + 8 * half;
    if (half >= 2 || position >= sequence.band.queries) return;
    problem.lse[problem.row_index(sequence.entry, head, sequence.first_query + position)] =
        half ? lse.half[1] : lse.half[0];
  }
};

}  // namespace ft::sm90
