// dQ in a pass of its own, laid out like the forward pass. It computes S and dP a second time, and
// in return sums dQ in registers: no atomics, no float buffer, and the same bits on each run.
#pragma once

#include "cuda/sm90/weights.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant>
struct BackwardOverQueries : Roles {
  static constexpr int kConsumers = Shape::kConsumers;
  static constexpr int kDim = Shape::kDim, kValueDim = Shape::kValueDim;
  static constexpr int kQueries = kConsumers * kGroupRows, kKeys = Shape::kKeys;
  static constexpr bool kDefers = kDefersDp<Variant, kDim / 2>;
  using Job = typename Variant::Job;

  struct Params {
    CUtensorMap q, k, v, d_out;
    AttentionBackward problem;
    Variant variant;
    Schedule schedule;
    int group_size;
  };

  struct Shared {
    SharedTile<T, kQueries, kDim> q[Shape::kResidentStages];
    SharedTile<T, kQueries, kValueDim> d_out[Shape::kResidentStages];
    SharedTile<T, kKeys, kDim> k[Shape::kKeyStages];
    SharedTile<T, kKeys, kValueDim> v[Shape::kValueStages];
    WorkPipe<Job, Shape::kResidentStages> work;
    Pipe<Shape::kKeyStages> keys;
    Pipe<Shape::kValueStages> values;

    FT_DEVICE void init() {
      work.init(1, kConsumers);
      keys.init(1, kConsumers);
      values.init(1, kConsumers);
    }
  };

  static FT_DEVICE Span steps_of(const Params& params, const Job& job) {
    return params.variant.template steps<Axis::Queries, kQueries, kKeys>(job);
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    const Variant& variant = params.variant;
    Writer keys(shared.keys);
    Writer values(shared.values);
    for (JobWriter work(params.schedule, variant, shared.work); work.next();) {
      const Job& job = work.job();
      const Box queries = variant.template box<Axis::Queries>(job, job.head, job.position);
      Barrier& filled = work.commit(sizeof(shared.q[0]) + sizeof(shared.d_out[0]));
      shared.q[work.stage].load(params.q, queries, filled);
      shared.d_out[work.stage].load(params.d_out, queries, filled);
      const Span steps = steps_of(params, job);
      const Box origin = variant.template box<Axis::Keys>(job, job.head / params.group_size, 0);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        const Box box = origin.moved(job.tile_at(step) * kKeys);
        keys.load(shared.k, params.k, box);
        values.load(shared.v, params.v, box);
      }
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    Reader keys(shared.keys);
    Reader values(shared.values);

    for (JobReader work(shared.work); work.next();) {
      const auto& job = work.job();
      const auto& sequence = variant.sequence(job);
      const Span steps = uniform<Variant>(steps_of(params, job));
      const int first_query = job.position + group * kGroupRows;
      const auto q = shared.q[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      const auto d_out = shared.d_out[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      OwnStatistics rows;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // A padding row is never stored, so any row's figures will do for it.
        const int position = min(first_query + thread_row() + 8 * half, sequence.band.queries - 1);
        const int64_t index =
            problem.row_index(sequence.entry, job.head, sequence.first_query + position);
        const Lse lse = problem.load_lse(index);
        const Baseline baseline = FoldedScale::baseline(lse);
        rows.origins.half[half] = baseline.origin, rows.offsets.half[half] = baseline.offset;
        rows.deltas.half[half] = delta_of_row(lse, problem.softmax_d[index]);
      }
      const bool any_far = rows.origins.is_set_in_warp();
      Accumulator<kDim> dq;
      dq.clear();

#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        Accumulator<kKeys> scores, d_weights;
        Weights<T, Axis::Queries, kKeys, Variant> weights;
        Fragments<T, kKeys> d_scores;
        const auto k = shared.k[keys.acquire()].all();
        mma_async<Overwrite>(scores, q, transposed(k));
        const auto v = shared.v[values.acquire()].all();
        if constexpr (!kDefers) mma_async<Overwrite>(d_weights, d_out, transposed(v));
        auto visit = variant.template visit<Axis::Queries, kKeys>(job, job.head, first_query,
                                                                  job.listed_at(step));
        finish<!kDefers>(scores);
        const Patch patch{job.head, first_query, visit.tile * kKeys};
        weights.modify(scores, variant, job, patch, visit, rows, any_far);
        if constexpr (kDefers) mma_async<Overwrite>(d_weights, d_out, transposed(v));
        weights.recompute(scores, variant, job, patch, visit, rows);
        finish(d_weights, weights.values);
        values.release();
        weights.differentiate(d_weights, variant, rows.delta());
        if constexpr (Variant::kGeneral)
          variant.template add_gradients<Axis::Queries>(problem, d_weights, job, patch, visit);
        weights.narrow_gradient(d_scores, d_weights, variant);
        mma_async<Accumulate>(dq, d_scores, k);
        finish(dq, d_scores);
        keys.release();
      }
      work.release();
      store_rows<T, Axis::Queries>(problem.dq, sequence, job.head, first_query, problem.head_dim,
                                   dq, {{problem.scale, problem.scale}});
    }
  }
};

}  // namespace ft::sm90
