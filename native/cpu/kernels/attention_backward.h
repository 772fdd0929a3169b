// Attention's backward pass. Each block of queries walks its visible keys once, finishing its own
// dq and adding to float sums of dk and dv that all the blocks of a key head share.
//
// Those sums take the blocks in one fixed order. With key heads to spare, a thread takes a whole
// one. With few, its blocks run on different threads as a pipeline, each a tile of keys behind the
// one before. Both ways give the same bits, so `deterministic` costs nothing.
#pragma once

#include "cpu/kernels/attention_tiles.h"
#include "cpu/simd/sums.h"

namespace ft::cpu::FT_ISA {

// One key head's dk and dv, [key, dim].
struct KeyGradients {
  Tile<float> dk, dv;

  KeyGradients(const AttentionBackward& problem, Carver& carver)
      : dk(carver.tile(problem.band.keys, problem.head_dim)),
        dv(carver.tile(problem.band.keys, problem.value_dim)) {}

  void clear(const AttentionBackward& problem) const {
    fill(dk.data, problem.band.keys * dk.stride, 0.f);
    fill(dv.data, problem.band.keys * dv.stride, 0.f);
  }

  void write(const AttentionBackward& problem, Head kv_head) const {
    write_block(kv_head.of(problem, problem.dk, 0), dk, problem.band.keys, problem.head_dim);
    write_block(kv_head.of(problem, problem.dv, 0), dv, problem.band.keys, problem.value_dim);
  }
};

// A block's place in a pipeline. Progress is the key below which a block, and so every block before
// it, has made all its additions.
struct Turn {
  const Progress* previous;
  Progress* own;

  void await(int64_t key) const {
    if (previous) previous->await(key);
  }

  void pass(int64_t key) const {
    if (own) own->publish(key);
  }
};

// One thread's buffers, and the work on one block.
class BackwardBlock {
 public:
  static constexpr int32_t kMaxPanels = 4;  // As many as stay in a 512 KiB L2, at 64 dims.

  BackwardBlock(const AttentionBackward& problem, int32_t panels, Carver& carver)
      : problem_(problem),
        tile_(problem, carver),
        weights_(carver.tile(kTileKeys, kPanelQueries)),
        d_scores_(carver.tile(kTileKeys, kPanelQueries)),
        spare_(carver.tile(kPanelQueries, greater(problem.head_dim, problem.value_dim))) {
    for (int32_t index = 0; index < panels; ++index) {
      Panel& panel = panels_[index];
      panel.scaled_queries = carver.tile(problem.head_dim, kPanelQueries);
      panel.d_out = carver.tile(problem.value_dim, kPanelQueries);
      panel.dq = carver.tile(problem.head_dim, kPanelQueries);
      panel.scaled_query_rows = carver.tile(kPanelQueries, problem.head_dim);
      panel.d_out_rows = carver.tile(kPanelQueries, problem.value_dim);
      panel.lse = carver.line(kPanelQueries);
      panel.softmax_d = carver.line(kPanelQueries);
    }
  }

  void compute(Head head, Span block, const KeyGradients& gradients, Turn turn) {
    const Head kv_head{head.batch, head.index / problem_.group_size()};
    const int32_t panels = ceil_div(block.size(), kPanelQueries);
    for (int32_t index = 0; index < panels; ++index) {
      start(panels_[index], head, piece(block, block.begin, kPanelQueries, index));
    }
    const Span visible = problem_.band.keys_of(block), tiles = visible.tiles(kTileKeys);
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tile_.read(problem_, kv_head, piece(visible, 0, kTileKeys, tile));
      turn.await(tile_.span.end);
      for (int32_t index = 0; index < panels; ++index) attend(panels_[index], gradients);
      turn.pass(tile_.span.end);
    }
    turn.await(problem_.band.keys);
    turn.pass(problem_.band.keys);
    for (int32_t index = 0; index < panels; ++index) finish(panels_[index], head);
  }

 private:
  struct Panel {
    Span queries;
    Tile<float> scaled_queries, d_out, dq;      // [dim, query]
    Tile<float> scaled_query_rows, d_out_rows;  // [query, dim]
    float *lse, *softmax_d;
  };

  void start(Panel& panel, Head head, Span queries) const {
    const int32_t count = queries.size();
    const int32_t head_dim = problem_.head_dim, value_dim = problem_.value_dim;
    panel.queries = queries;
    read_scaled_queries(panel.scaled_queries, problem_, head, queries);
    read_padded(panel.scaled_query_rows, panel.scaled_queries.matrix().transposed(), count,
                head_dim);
    read_padded(panel.d_out_rows, head.of(problem_, problem_.d_out, queries.begin), count,
                value_dim);
    read_padded(panel.d_out, panel.d_out_rows.matrix().transposed(), value_dim, count);
    fill(panel.dq.data, head_dim * kPanelQueries, 0.f);

    // An lse of +infinity gives weights of 0, to spare lanes and to queries that see no key.
    fill(panel.lse, kPanelQueries, kInfinity);
    fill(panel.softmax_d, kPanelQueries, 0.f);
    read_block(spare_, head.of(problem_, problem_.out, queries.begin), count, value_dim);
    const int64_t first_row = problem_.row_index(head.batch, head.index, queries.begin);
    for (int32_t i = 0; i < count; ++i) {
      const int64_t row = first_row + i;
      const float d_lse = problem_.d_lse ? problem_.d_lse[row] : 0.f;
      problem_.softmax_d[row] = float(dot(panel.d_out_rows[i], spare_[i], value_dim)) - d_lse;
      if (problem_.lse[row] == -kInfinity) continue;
      panel.lse[i] = problem_.lse[row];
      panel.softmax_d[i] = problem_.softmax_d[row];
    }
  }

  void attend(const Panel& panel, const KeyGradients& gradients) const {
    const Span keys = overlap(tile_.span, problem_.band.keys_of(panel.queries));
    if (keys.empty()) return;
    const int32_t queries = panel.queries.size();
    const int32_t head_dim = problem_.head_dim, value_dim = problem_.value_dim;
    const Tile<float> dk = gradients.dk.from(keys.begin, 0), dv = gradients.dv.from(keys.begin, 0);

    make_scores(weights_, problem_, panel.scaled_queries, panel.queries, tile_, keys);
    multiply({d_scores_, as_is(tile_.values_from(keys.begin)), panel.d_out, kNoAddend, keys.size(),
              queries, value_dim});
    differentiate_softmax(panel, keys.size());
    multiply({panel.dq, transposed(tile_.keys_from(keys.begin)), d_scores_, panel.dq, head_dim,
              queries, keys.size()});
    multiply({dk, as_is(d_scores_), panel.scaled_query_rows, dk, keys.size(), head_dim, queries});
    multiply({dv, as_is(weights_), panel.d_out_rows, dv, keys.size(), value_dim, queries});
  }

  // Turns the scores into weights, and the gradient of the weights into that of the scores.
  void differentiate_softmax(const Panel& panel, int32_t keys) const {
    for (int32_t lane = 0; lane < panel.queries.size(); lane += kLanes) {
      const Floats lse = load(panel.lse + lane), softmax_d = load(panel.softmax_d + lane);
      const Tile<float> weights = weights_.from(0, lane), d_scores = d_scores_.from(0, lane);
      for (int32_t key = 0; key < keys; ++key) {
        const Floats weight = weight_of(load(weights[key]) - lse);
        store(weights[key], weight);
        store(d_scores[key], weight * (load(d_scores[key]) - softmax_d));
      }
    }
  }

  void finish(const Panel& panel, Head head) const {
    const Span queries = panel.queries;
    scale_tile(panel.dq, problem_.head_dim, queries.size(), problem_.scale);
    write_transposed(head.of(problem_, problem_.dq, queries.begin), panel.dq, queries.size(),
                     problem_.head_dim, spare_);
  }

  const AttentionBackward& problem_;
  KeyTile tile_;
  Tile<float> weights_, d_scores_, spare_;
  Panel panels_[kMaxPanels];
};

inline void run(Context& context, const AttentionBackward& problem) {
  const int64_t kv_heads = int64_t(problem.batch) * problem.kv_heads;
  if (kv_heads == 0) return;
  const int32_t queries = problem.band.queries, group = problem.group_size();
  const int32_t panels =
      greater(1, lesser(BackwardBlock::kMaxPanels, ceil_div(queries, kPanelQueries)));
  const int32_t block_queries = panels * kPanelQueries;
  // A step is one block of one query head.
  const int64_t steps = int64_t(ceil_div(queries, block_queries)) * group;
  const int64_t step_cycles = block_cycles_per_dim(problem.band, block_queries) *
                              (3 * problem.head_dim + 2 * problem.value_dim + 32);

  // Whole heads keep their sums in one core's cache, so they win unless they leave threads idle.
  const int64_t idle = round_up(kv_heads, context.threads()) - kv_heads;
  const bool pipelined = steps > 1 && 4 * idle > kv_heads;
  const int64_t stages = pipelined ? steps : 1, stage_steps = steps / stages;
  const Team team(context, kv_heads * stages, stage_steps * step_cycles);

  Carver block_size, gradients_size;
  BackwardBlock{problem, panels, block_size};
  KeyGradients{problem, gradients_size};
  const Scratch<float> buffers(context, block_size.used(), team.size());
  const Scratch<float> sums(context, gradients_size.used(), pipelined ? kv_heads : team.size());
  const int64_t turns = pipelined ? kv_heads * stages : 0;
  const Scratch<Progress> progress(context, turns);
  for (int64_t turn = 0; turn < turns; ++turn) progress.get()[turn].count = 0;

  // Neighbouring items belong to different key heads, so that they seldom wait for each other.
  team.for_each([&](int64_t item, int member) {
    const int64_t owner = item % kv_heads, stage = item / kv_heads;
    const Head kv_head{owner / problem.kv_heads, owner % problem.kv_heads};
    Carver own_buffers(buffers.get(member)), own_sums(sums.get(pipelined ? owner : member));
    BackwardBlock block(problem, panels, own_buffers);
    const KeyGradients gradients(problem, own_sums);
    const Turn turn{stage > 0 ? progress.get() + item - kv_heads : nullptr,
                    pipelined ? progress.get() + item : nullptr};

    if (stage == 0) gradients.clear(problem);
    for (int64_t step = stage * stage_steps; step < (stage + 1) * stage_steps; ++step) {
      const Head head{kv_head.batch, kv_head.index * group + step % group};
      const Span rows = piece({0, queries}, 0, block_queries, int32_t(step / group));
      block.compute(head, rows, gradients, turn);
    }
    if (stage == stages - 1) gradients.write(problem, kv_head);
  });
}

}  // namespace ft::cpu::FT_ISA
