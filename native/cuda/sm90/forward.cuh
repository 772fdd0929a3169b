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
  static FT_DEVICE Span steps_of(const Params& params, const Job& job) {
    const Span steps = params.variant.template steps<Axis::Queries, kQueries, kKeys>(job);
    return steps.empty() ? Span{0, 1} : steps;
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer keys(shared.keys), values(shared.values);
    for (Postings work(params.schedule, variant, shared.work); work.next();) {
      const Job& job = work.job();
      const Box queries = variant.template box<Axis::Queries>(job, job.head, job.position);
      shared.q[work.stage].load(params.q, queries, work.commit(sizeof(shared.q[0])));
      const Span steps = steps_of(params, job);
      const Box origin = variant.template box<Axis::Keys>(job, job.head / params.group_size, 0);
      Box box = origin.moved(job.tile_at(steps.end - 1) * kKeys);
      // Keys run one tile ahead of values, as the consumers use them.
      keys.load(shared.k, params.k, box);
#pragma unroll 1
      for (int step = steps.end - 1; step >= steps.begin; --step) {
        const Box trailing = box;
        if (step > steps.begin) {
          box = origin.moved(job.tile_at(step - 1) * kKeys);
          keys.load(shared.k, params.k, box);
        } else {
          work.claim();
        }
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
      const Span steps = uniform<Variant>(steps_of(params, job));
      const int first_query = job.position + group * kGroupRows;
      const auto queries = shared.q[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      OnlineSoftmax softmax(variant.sink(job.head));
      Accumulator<kDim> output;
      Fragments<T, kKeys> weights;

      const auto visit_at = [&](int step) {
        return variant.template visit<Axis::Queries, kKeys>(job, job.head, first_query,
                                                            job.stop_at(step));
      };

      // Turns a tile's products into weights, and waits for the next keys. That wait also ends a
      // basic block, without which ptxas hoists the wait for the value product above the softmax.
      const auto weigh = [&](Accumulator<kKeys>& scores, int step, auto& visit) {
        keys.release();
        if (step == steps.begin) work.release();
        const Patch patch{job.head, first_query, visit.tile * kKeys};
        variant.template modify<Axis::Queries>(scores, job, patch, visit);
        const RowPair decay = softmax.absorb(scores, variant.exponent_scale);
        if constexpr (Variant::kDrops) {
          variant.template each_dropped<Axis::Queries>(scores, job, patch,
                                                       [](float& weight) { weight = 0.f; });
        }
        scores.pin();
        if (step > steps.begin) keys.acquire();
        return decay;
      };

      Accumulator<kKeys> opening;
      mma_async<Overwrite>(opening, queries, transposed(shared.k[keys.acquire()].all()));
      output.clear();
      auto first_visit = visit_at(steps.end - 1);
      finish(opening);
      weigh(opening, steps.end - 1, first_visit);
      narrow(weights, opening);

      // `weights` trails `scores` by a tile, so each softmax runs under the last tile's product.
#pragma unroll 1
      for (int step = steps.end - 2; step >= steps.begin; --step) {
        Accumulator<kKeys> scores;
        turns.wait();
        mma_async<Overwrite>(scores, queries, transposed(shared.k[keys.stage()].all()));
        mma_async<Accumulate>(output, weights, shared.v[values.acquire()].all());
        turns.pass();
        auto visit = visit_at(step);
        finish<1>(scores);
        const RowPair decay = weigh(scores, step, visit);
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
