// The backward pass. A tile of keys and values stays resident, with its gradients in registers,
// while the queries of each head in its group stream past it.
//
// The weights and the scores' gradients pass through shared memory. That lets each of the five
// products be cut among the warps in the way that reads least, which matters since shared memory
// can barely feed the tensor cores.
#pragma once

#include "gpu/attention/portable/query_sums.cuh"
#include "gpu/attention/portable/schedule.cuh"
#include "gpu/attention/portable/variants.cuh"

namespace ft::portable {

// A tile cut into parts for kWarps: as square as they can be, and of at most kMostBlocks.
template <int kTileRows, int kTileColumns, int kWarps, int kMostBlocks = INT32_MAX>
struct Parts {
  static constexpr int kDown = kTileRows / kBlock, kAlong = kTileColumns / kBlock;
  static constexpr int kBlocks = lesser(greater(kDown * kAlong / kWarps, 1), kMostBlocks);
  static constexpr int kRows = kBlock * lesser(kDown, kBlocks >= 4 ? 2 : 1);
  static constexpr int kColumns = kBlocks * kBlock * kBlock / kRows;
  static constexpr int kCount = kDown * kAlong / kBlocks;
  static_assert(kTileColumns % kColumns == 0, "the parts fill the tile");

  static FT_DEVICE int row(uint32_t part) { return part % (kTileRows / kRows) * kRows; }
  static FT_DEVICE int column(uint32_t part) { return part / (kTileRows / kRows) * kColumns; }
};

template <class Mma, class Shape, class Variant>
struct Backward {
  using T = typename Mma::Element;
  static constexpr int kDim = Shape::kDim, kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  static constexpr int kWarps = Shape::kWarps, kThreads = kWarps * gpu::kWarpSize;
  // Q and dO stream through these. With two, each arrives under a product that reads the other. A
  // third lets dO come a step early, which saves a barrier. With one, Q must be read twice.
  static constexpr int kBuffers = Shape::kBuffers;

  using ScoreParts = Parts<kQueries, kKeys, kWarps>;
  using KeyParts = Parts<kKeys, kDim, kWarps>;
  // dQ has only the registers that the scores have left.
  using QueryParts = Parts<kQueries, kDim, kWarps, 4>;
  static constexpr int kQueryRounds = QueryParts::kCount / kWarps;
  static_assert(KeyParts::kCount == kWarps, "each warp holds a part of dK and dV");
  static_assert(QueryParts::kCount % kWarps == 0, "the warps share dQ evenly");

  using Scores = Accumulator<Mma, ScoreParts::kRows, ScoreParts::kColumns>;
  using Rows = RowVector<Mma, ScoreParts::kRows>;
  using Baselines = RowVector<Mma, ScoreParts::kRows, Baseline>;

  struct Params {
    AttentionBackward problem;
    Schedule schedule;
    QuerySums sums;
    Turns turns;
    typename Variant::Arguments arguments;
  };

  struct Shared {
    SharedTile<Mma, kKeys, kDim> k, v;
    SharedTile<Mma, kQueries, kDim> streamed[kBuffers];
    SharedTile<Mma, kQueries, kKeys> weights, d_scores;
    // Kept here to spare registers.
    typename Variant::Tile planned;
    Schedule::Work work;
  };

  // A tile of one head's queries.
  struct Step {
    int head, tile;
  };

  static FT_DEVICE void run(const Params& params, Shared& shared) {
    const AttentionBackward& p = params.problem;
    const gpu::TilePlan& plan = params.schedule.plan;
    if (threadIdx.x == 0) {
      shared.work = params.schedule.work(params.turns.block_number());
      shared.planned = Variant::tile(params.arguments, plan, shared.work.tile, shared.work.head);
    }
    __syncthreads();
    const auto& planned = shared.planned;
    const Sequence& sequence = planned.sequence;
    if (sequence.index < 0) return;

    const auto own_rows = [&](const HeadTensor& tensor, int dims, int repeats = 1) {
      return key_rows<T>(tensor, sequence, shared.work.head / repeats, dims).from(planned.position);
    };
    const auto load_q = [&](Step step) {
      shared.streamed[0].template load<kThreads>(
          query_rows<T>(p.q, sequence, step.head, p.head_dim).from(step.tile * kQueries));
    };
    int d_out_buffer = kBuffers - 1;
    const auto load_d_out = [&](Step step) {
      shared.streamed[d_out_buffer].template load<kThreads>(
          query_rows<T>(p.d_out, sequence, step.head, p.value_dim).from(step.tile * kQueries));
    };

    const Span steps = planned.steps(kQueries);
    const auto step_at = [&](int head, int index) { return Step{head, planned.tile_at(index)}; };
    const int first_head = shared.work.head * p.group_size();
    const Span heads{first_head, steps.empty() ? first_head : first_head + p.group_size()};
    if (!heads.empty()) {
      shared.k.template load<kThreads>(own_rows(p.k, p.head_dim, p.key_repeats));
      shared.v.template load<kThreads>(own_rows(p.v, p.value_dim, p.key_repeats));
      load_q(step_at(heads.begin, steps.end - 1));
      if (kBuffers == 3) load_d_out(step_at(heads.begin, steps.end - 1));
    }

    const int warp = warp_index();
    const bool has_scores = ScoreParts::kCount == kWarps || warp < ScoreParts::kCount;
    const int score_row = ScoreParts::row(warp), score_column = ScoreParts::column(warp);
    const int key_row = KeyParts::row(warp), key_column = KeyParts::column(warp);
    Accumulator<Mma, KeyParts::kRows, KeyParts::kColumns> dk{}, dv{};

#pragma unroll 1
    for (int head = heads.begin; head < heads.end; ++head) {
      const Variant variant(p, params.arguments, planned, gpu::Axis::Keys, head);
#pragma unroll 1
      for (int index = steps.end - 1; index >= steps.begin; --index) {
        const Step step = step_at(head, index);
        const Step next =
            index > steps.begin ? step_at(head, index - 1) : step_at(head + 1, steps.end - 1);
        const bool has_next = next.head < heads.end;
        const Corner corner{step.tile * kQueries + score_row, planned.position + score_column};
        const SharedView<T> q = shared.streamed[0].view(),
                            d_out = shared.streamed[d_out_buffer].view();
        const auto add_to_dv = [&] {
          add_product<kQueries>(dv, shared.weights.view().transposed().from(key_row, 0),
                                d_out.from(0, key_column));
        };

        // Ahead of the barrier, or the compiler sinks these loads to where they are needed.
        const Statistics statistics = load_statistics(p, sequence, head, corner.query);
        await_tiles<Mma>();
        if (kBuffers == 2) load_d_out(step);
        if (kBuffers == 3 && has_next) {
          d_out_buffer = 3 - d_out_buffer;
          load_d_out(next);
        }
        Scores scores{}, d_weights{};
        Baselines baselines;
        if (has_scores) {
          add_product<kDim>(scores, q.from(score_row, 0),
                            shared.k.view().transposed().from(0, score_column));
          variant.scale_and_mask(scores, corner, index);
          baselines = variant.rebase(scores, statistics.lse, [&](int i) {
            return load_residual(p, sequence, head, corner.query + Rows::row(i));
          });
        }

        if (kBuffers == 1) replace_tile([&] { load_d_out(step); });
        if (kBuffers == 2) await_tiles<Mma>();
        if (has_scores) {
          add_product<kDim>(d_weights, d_out.from(score_row, 0),
                            shared.v.view().transposed().from(0, score_column));
          differentiate(p, variant, corner, baselines, statistics.softmax_d, scores, d_weights,
                        shared.weights.view().from(score_row, score_column),
                        shared.d_scores.view().from(score_row, score_column));
        }
        if (p.deterministic)
          params.turns.template await<kQueries>(plan, planned, shared.work.tile, head, step.tile);
        __syncthreads();

        // Atomic additions drain slowly, so each half of dQ has a product to hide under.
        add_to_dq<0, kQueryRounds / 2>(params, shared, step);
        if (kBuffers == 1) {
          add_to_dv();
          replace_tile([&] { load_q(step); });
        }
        add_product<kQueries>(dk, shared.d_scores.view().transposed().from(key_row, 0),
                              q.from(0, key_column));
        __syncthreads();

        if (has_next) load_q(next);
        add_to_dq<kQueryRounds / 2, kQueryRounds>(params, shared, step);
        if (kBuffers > 1) add_to_dv();
        if (p.deterministic) params.turns.pass(plan, shared.work.tile, head, step.tile);
      }
    }
    if constexpr (Variant::kGenerated) {
      for (int head = first_head; p.deterministic && head < first_head + p.group_size(); ++head) {
        params.turns.template await<kQueries>(plan, planned, shared.work.tile, head, 0);
        params.turns.pass(plan, shared.work.tile, head, 0);
      }
    }

    dk.scale(p.scale);
    if (p.dropout.state) dv.scale(p.dropout.scale);
    __syncthreads();
    dk.store(shared.k.view().from(key_row, key_column));
    dv.store(shared.v.view().from(key_row, key_column));
    __syncthreads();
    shared.k.template store<kThreads>(own_rows(p.dk, p.head_dim));
    shared.v.template store<kThreads>(own_rows(p.dv, p.value_dim));
  }

  template <class Load>
  static FT_DEVICE void replace_tile(Load load) {
    __syncthreads();
    load();
    await_tiles<Mma>();
  }

  struct Statistics {
    Rows lse, softmax_d;
  };

  // A row past the sequence's end is like one that saw no key.
  static FT_DEVICE Statistics load_statistics(const AttentionBackward& p, const Sequence& sequence,
                                              int head, int first_query) {
    const int64_t first = p.row_index(sequence.entry, head, sequence.first_query + first_query);
    Statistics statistics;
    unrolled<Rows::kSize>([&](int i) {
      const bool exists = first_query + Rows::row(i) < sequence.band.queries;
      statistics.lse.at[i] = exists ? p.lse[first + Rows::row(i)] : -kInfinity;
      statistics.softmax_d.at[i] = exists ? p.softmax_d[first + Rows::row(i)] : 0.f;
    });
    return statistics;
  }

  static FT_DEVICE float load_residual(const AttentionBackward& p, const Sequence& sequence,
                                       int head, int query) {
    if (query >= sequence.band.queries) return 0.f;
    return p.lse_residual[p.row_index(sequence.entry, head, sequence.first_query + query)];
  }

  // Stores the weights after dropout, and the gradients of the scaled products:
  // dS = P (dP - softmax_d), times the derivative of softcap or the score mod.
  static FT_DEVICE void differentiate(const AttentionBackward& p, const Variant& variant,
                                      Corner corner, const Baselines& baselines,
                                      const Rows& softmax_d, Scores& scores, Scores& d_weights,
                                      SharedView<T> weights_to, SharedView<T> d_scores_to) {
    scores.each_block([&](auto& block, int row, int column) {
      const Corner here = corner.moved(row, column);
      const auto unmodified = block;
      const auto derivative = variant.add_terms(block, here);
      auto gradient = d_weights.blocks[row / kBlock][column / kBlock];
      auto kept = block_of<Mma>(1.f);
      if (variant.drops()) {
        kept = variant.survivors(here);
        each_value<Mma>(
            [&](int i, int j) { gradient.at[i][j] *= kept.at[i][j] * p.dropout.scale; });
      }
      each_value<Mma>([&](int i, int j) {
        const int entry = row / kBlock * Mma::kLaneRows + i;
        const float weight = variant.weight(block.at[i][j], baselines.at[entry]);
        gradient.at[i][j] = weight * (gradient.at[i][j] - softmax_d.at[entry]);
        block.at[i][j] = weight * kept.at[i][j];
      });
      variant.add_gradients(p, gradient, unmodified, here);
      each_value<Mma>([&](int i, int j) { gradient.at[i][j] *= derivative.at[i][j]; });
      Mma::store(weights_to.at(row, column), weights_to.stride, block);
      Mma::store(d_scores_to.at(row, column), d_scores_to.stride, gradient);
    });
  }

  template <int kFirstRound, int kEndRound>
  static FT_DEVICE void add_to_dq(const Params& params, Shared& shared, Step step) {
    const Sequence& sequence = shared.planned.sequence;
    unrolled<kEndRound - kFirstRound>([&](int round) {
      const int part = (kFirstRound + round) * kWarps + warp_index();
      const int first_row = QueryParts::row(part), first_column = QueryParts::column(part);
      Accumulator<Mma, QueryParts::kRows, QueryParts::kColumns> dq{};
      add_product<kKeys>(dq, shared.d_scores.view().from(first_row, 0),
                         shared.k.view().from(0, first_column));
      dq.each_block([&](auto& block, int row, int column) {
        // Strips past the end are 0, and go to the last. A branch would keep the additions from
        // mingling with the next product.
        const int query = lesser(step.tile * kQueries + first_row + row, sequence.band.queries - 1);
        float* to =
            params.sums.strip(params.problem, sequence, step.head, query) + first_column * kBlock;
        each_value<Mma>([&](int i, int j) {
          Mma::add_to_global(to + QuerySums::offset<Mma>(column, i, j), block.at[i][j]);
        });
      });
    });
  }
};

}  // namespace ft::portable
