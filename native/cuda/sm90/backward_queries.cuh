// dQ in a pass of its own, laid out like the forward pass. It computes S and dP a second time, and
// in return sums dQ in registers: no atomics, no float buffer, and the same bits on each run.
#pragma once

#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/softmax.cuh"
#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant>
struct BackwardOverQueries {
  static constexpr int kConsumers = Shape::kConsumers, kDim = Shape::kDim;
  static constexpr int kQueries = kConsumers * kGroupRows, kKeys = Shape::kKeys;

  struct Params {
    CUtensorMap q, k, v, d_out;
    AttentionBackward problem;
    Variant variant;
    Schedule schedule;
    int group_size;
  };

  struct Shared {
    SharedTile<T, kQueries, kDim> q[Shape::kResidentStages], d_out[Shape::kResidentStages];
    SharedTile<T, kKeys, kDim> k[Shape::kKeyStages], v[Shape::kValueStages];
    WorkPipe<Shape::kResidentStages> work;
    Pipe<Shape::kKeyStages> keys;
    Pipe<Shape::kValueStages> values;

    FT_DEVICE void init() {
      work.init(1, 4 * kConsumers);
      keys.init(1, 4 * kConsumers);
      values.init(1, 4 * kConsumers);
    }
  };

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    Writer keys(shared.keys);
    Writer values(shared.values);
    for (Postings work(params.schedule, shared.work); work.next();) {
      const Corner queries = work.corner;
      Barrier& filled = work.commit(2 * sizeof(shared.q[0]));
      shared.q[work.stage].load(params.q, queries, filled);
      shared.d_out[work.stage].load(params.d_out, queries, filled);
      const Span tiles = params.variant.key_tiles(queries, kQueries, kKeys);
      const int kv_head = queries.head / params.group_size;
#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        const Corner corner{queries.batch, kv_head, tile * kKeys};
        keys.load(shared.k, params.k, corner);
        values.load(shared.v, params.v, corner);
      }
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    Reader keys(shared.keys);
    Reader values(shared.values);

    for (Work work(shared.work); work.next();) {
      const Span tiles = variant.key_tiles(work.corner, kQueries, kKeys);
      const Corner rows{work.corner.batch, work.corner.head,
                        work.corner.position + group * kGroupRows};
      const auto q = shared.q[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      const auto d_out = shared.d_out[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      RowPair lse, delta;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // A padding row is never stored, so any row's figures will do for it.
        const int position = min(rows.position + thread_row() + 8 * half, problem.band.queries - 1);
        const int64_t index = problem.row_index(rows.batch, rows.head, position);
        lse.half[half] = lse_in_base_2(problem.lse[index]);
        delta.half[half] = problem.softmax_d[index];
      }
      Accumulator<kDim> dq;
      dq.clear();

#pragma unroll 1
      for (int tile = tiles.begin; tile < tiles.end; ++tile) {
        Accumulator<kKeys> scores, d_weights;
        Fragments<T, kKeys> d_scores;
        const auto k = shared.k[keys.acquire()].all();
        mma_async<Overwrite>(scores, q, transposed(k));
        mma_async<Overwrite>(d_weights, d_out, transposed(shared.v[values.acquire()].all()));

        finish<1>(scores);
        variant.template modify<QueriesDown>(scores, rows, tile * kKeys);
        scores.each([&](float& score, int half, int) {
          score = exp2_approx(fmaf(score, variant.exponent_scale, -lse.half[half]));
        });

        finish(d_weights, scores);
        values.release();
#pragma unroll
        for (int i = 0; i < scores.kCount; ++i) {
          scores.values[i] *= d_weights.values[i] - delta.half[scores.half_of(i)];
        }
        narrow(d_scores, scores);
        mma_async<Accumulate>(dq, d_scores, k);
        finish(dq, d_scores);
        keys.release();
      }
      work.release();
      store_rows<T>(problem.dq, rows, problem.band.queries, problem.head_dim, dq,
                    {{problem.scale, problem.scale}});
    }
  }
};

}  // namespace ft::sm90
