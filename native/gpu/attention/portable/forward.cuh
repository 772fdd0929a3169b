// The forward pass. A tile of queries stays resident while keys and values stream past it. Each
// warp owns some rows outright, so their weights never leave its registers.
#pragma once

#include "gpu/attention/portable/schedule.cuh"
#include "gpu/attention/portable/softmax.cuh"
#include "gpu/attention/portable/variants.cuh"

namespace ft::portable {

template <class Mma, class Shape, class Variant>
struct Forward {
  using T = typename Mma::Element;
  static constexpr int kDim = Shape::kDim, kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  static constexpr int kThreads = Shape::kWarps * gpu::kWarpSize, kRows = kQueries / Shape::kWarps;
  static_assert(kRows % kBlock == 0, "a warp owns whole blocks");

  struct Params {
    AttentionForward problem;
    Schedule schedule;
    typename Variant::Arguments arguments;
  };

  // One buffer each is enough: values arrive under the product with keys, and keys under the other.
  struct Shared {
    SharedTile<Mma, kQueries, kDim> q;
    SharedTile<Mma, kKeys, kDim> k, v;
  };

  static FT_DEVICE void run(const Params& params, Shared& shared) {
    const AttentionForward& p = params.problem;
    const Schedule::Work work = params.schedule.work(blockIdx.x);
    const int head = work.head % p.heads, share = work.head / p.heads;
    // Under a causal mask the last queries have the most to do.
    const gpu::TilePlan& plan = params.schedule.plan;
    const auto planned = Variant::tile(params.arguments, plan, plan.count - 1 - work.tile, head);
    const Sequence& sequence = planned.sequence;
    if (sequence.index < 0) return;

    const auto keys = key_rows<T>(p.k, sequence, head / p.group_size(), p.head_dim);
    const auto values = key_rows<T>(p.v, sequence, head / p.group_size(), p.value_dim);
    const Span steps = p.shares.share(planned.steps(kKeys), share);
    if (!steps.empty()) {
      shared.q.template load<kThreads>(
          query_rows<T>(p.q, sequence, head, p.head_dim).from(planned.position));
      shared.k.template load<kThreads>(keys.from(planned.tile_at(steps.end - 1) * kKeys));
    }

    const int first_row = warp_index() * kRows;
    const SharedView<T> own_rows = shared.q.view().from(first_row, 0);
    const Variant variant(p, params.arguments, planned, gpu::Axis::Queries, head);
    OnlineSoftmax<Mma, kRows, Variant> softmax(variant);
    Accumulator<Mma, kRows, kDim> output{};

#pragma unroll 1
    for (int step = steps.end - 1; step >= steps.begin; --step) {
      const Corner corner{planned.position + first_row, planned.tile_at(step) * kKeys};
      await_tiles<Mma>();
      shared.v.template load<kThreads>(values.from(corner.key));
      Accumulator<Mma, kRows, kKeys> scores{};
      add_product<kDim>(scores, own_rows, shared.k.view().transposed());
      variant.scale_and_mask(scores, corner, step);
      scores.each_block([&](auto& block, int row, int column) {
        variant.add_terms(block, corner.moved(row, column));
      });

      await_tiles<Mma>();
      if (step > steps.begin)
        shared.k.template load<kThreads>(keys.from(planned.tile_at(step - 1) * kKeys));
      output.scale_rows(softmax.absorb(scores));
      if (variant.drops()) drop(scores, variant, corner);
      add_product(output, scores, shared.v.view());
    }

    const auto totals = softmax.totals(p.sinks ? p.sinks[head] : -kInfinity);
    Sequence results = sequence;
    results.entry = p.result_entry(sequence, share);
    store_lse(p, results, head, planned.position + first_row, totals.lse);
    output.scale_rows(totals.normaliser);
    if (variant.drops()) output.scale(p.dropout.scale);
    // Passing through the queries' place makes the stores whole rows.
    output.store(own_rows);
    __syncthreads();
    shared.q.template store<kThreads>(
        query_rows<T>(p.out, results, head, p.value_dim).from(planned.position));
  }

  static FT_DEVICE void drop(Accumulator<Mma, kRows, kKeys>& weights, const Variant& variant,
                             Corner corner) {
    weights.each_block([&](auto& block, int row, int column) {
      const auto kept = variant.survivors(corner.moved(row, column));
      each_value<Mma>([&](int i, int j) { block.at[i][j] *= kept.at[i][j]; });
    });
  }

  static FT_DEVICE void store_lse(const AttentionForward& p, const Sequence& sequence, int head,
                                  int first_query, const RowVector<Mma, kRows, Lse>& lse) {
    if (Mma::column(0) != 0) return;
    const int64_t first_row = p.row_index(sequence.entry, head, sequence.first_query);
    unrolled<RowVector<Mma, kRows>::kSize>([&](int i) {
      const int query = first_query + lse.row(i);
      if (query < sequence.band.queries) p.store_lse(first_row + query, lse.at[i]);
    });
  }
};

}  // namespace ft::portable
