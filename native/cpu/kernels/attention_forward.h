// Attention's forward pass: each block of queries walks its visible keys with an online softmax.
#pragma once

#include "cpu/kernels/attention_tiles.h"

namespace ft::cpu::FT_ISA {

// One thread's buffers, and the work on one block.
class ForwardBlock {
 public:
  static constexpr int32_t kMaxPanels = 8;  // As many as stay in a 512 KiB L2, at 64 dims.

  ForwardBlock(const AttentionForward& problem, int32_t panels, Carver& carver)
      : problem_(problem),
        tile_(problem, carver),
        scores_(carver.tile(kTileKeys, kPanelQueries)),
        spare_(carver.tile(kPanelQueries, problem.value_dim)) {
    for (int32_t index = 0; index < panels; ++index) {
      Panel& panel = panels_[index];
      panel.scaled_queries = carver.tile(problem.head_dim, kPanelQueries);
      panel.output = carver.tile(problem.value_dim, kPanelQueries);
      panel.maximum = carver.line(kPanelQueries);
      panel.total = carver.line(kPanelQueries);
    }
  }

  void compute(Head head, Span block) {
    const Head kv_head{head.batch, head.index / problem_.group_size()};
    const int32_t panels = ceil_div(block.size(), kPanelQueries);
    for (int32_t index = 0; index < panels; ++index) {
      start(panels_[index], head, piece(block, block.begin, kPanelQueries, index));
    }
    const Span visible = problem_.band.keys_of(block), tiles = visible.tiles(kTileKeys);
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tile_.read(problem_, kv_head, piece(visible, 0, kTileKeys, tile));
      for (int32_t index = 0; index < panels; ++index) attend(panels_[index]);
    }
    for (int32_t index = 0; index < panels; ++index) finish(panels_[index], head);
  }

 private:
  struct Panel {
    Span queries;
    Tile<float> scaled_queries, output;  // [dim, query]
    float *maximum, *total;              // Of each query's scores and weights so far.
  };

  void start(Panel& panel, Head head, Span queries) const {
    panel.queries = queries;
    read_scaled_queries(panel.scaled_queries, problem_, head, queries);
    fill(panel.output.data, problem_.value_dim * kPanelQueries, 0.f);
    fill(panel.maximum, kPanelQueries, -kInfinity);
    fill(panel.total, kPanelQueries, 0.f);
  }

  void attend(const Panel& panel) const {
    const Span keys = overlap(tile_.span, problem_.band.keys_of(panel.queries));
    if (keys.empty()) return;
    make_scores(scores_, problem_, panel.scaled_queries, panel.queries, tile_, keys);
    for (int32_t lane = 0; lane < panel.queries.size(); lane += kLanes) {
      absorb(panel, lane, keys.size());
    }
    multiply({panel.output, transposed(tile_.values_from(keys.begin)), scores_, panel.output,
              problem_.value_dim, panel.queries.size(), keys.size()});
  }

  // Turns one vector of queries' scores into weights, and brings their sums to the new maximum.
  void absorb(const Panel& panel, int32_t lane, int32_t keys) const {
    const Tile<float> scores{scores_.data + lane, kPanelQueries};
    const Floats before = load(panel.maximum + lane);
    const Floats maximum = larger(before, column_maximum(scores, keys));
    // A query that has seen no key yet must not compute -infinity less -infinity.
    const Floats shift = maximum == -kInfinity ? Floats{} : maximum;
    Floats total{};
    for (int32_t key = 0; key < keys; ++key) {
      const Floats weights = weight_of(load(scores[key]) - shift);
      store(scores[key], weights);
      total += weights;
    }
    const Floats decay = weight_of(before - shift);
    store(panel.maximum + lane, maximum);
    store(panel.total + lane, load(panel.total + lane) * decay + total);
    scale_output(panel, lane, decay);
  }

  static Floats column_maximum(Tile<float> scores, int32_t keys) {
    Floats best = splat(-kInfinity);
    int32_t key = 0;
    // Four chains hide the latency of each comparison.
    Floats chains[4] = {best, best, best, best};
    for (; key + 4 <= keys; key += 4) {
      FT_UNROLL
      for (int i = 0; i < 4; ++i) chains[i] = larger(chains[i], load(scores[key + i]));
    }
    for (; key < keys; ++key) best = larger(best, load(scores[key]));
    for (const Floats chain : chains) best = larger(best, chain);
    return best;
  }

  void scale_output(const Panel& panel, int32_t lane, Floats factors) const {
    const Tile<float> output{panel.output.data + lane, kPanelQueries};
    for (int32_t dim = 0; dim < problem_.value_dim; ++dim) {
      store(output[dim], load(output[dim]) * factors);
    }
  }

  void finish(const Panel& panel, Head head) const {
    const Span queries = panel.queries;
    for (int32_t lane = 0; lane < queries.size(); lane += kLanes) {
      const Floats total = load(panel.total + lane);
      scale_output(panel, lane, total == 0.f ? Floats{} : 1.f / total);
    }
    write_transposed(head.of(problem_, problem_.out, queries.begin), panel.output, queries.size(),
                     problem_.value_dim, spare_);
    float* const lse = problem_.lse + problem_.row_index(head.batch, head.index, queries.begin);
    for (int32_t i = 0; i < queries.size(); ++i) lse[i] = panel.maximum[i] + logf(panel.total[i]);
  }

  const AttentionForward& problem_;
  KeyTile tile_;
  Tile<float> scores_, spare_;
  Panel panels_[kMaxPanels];
};

inline void run(Context& context, const AttentionForward& problem) {
  const int32_t queries = problem.band.queries;
  const int64_t heads = int64_t(problem.batch) * problem.heads;
  if (heads == 0 || queries == 0) return;

  // Blocks shrink until every thread has several. No query's result depends on their size.
  int32_t panels = lesser(ForwardBlock::kMaxPanels, ceil_div(queries, kPanelQueries));
  while (panels > 1 && heads * ceil_div(queries, panels * kPanelQueries) < 4 * context.threads()) {
    panels /= 2;
  }
  const int32_t block_queries = panels * kPanelQueries, blocks = ceil_div(queries, block_queries);
  const int64_t cycles = block_cycles_per_dim(problem.band, block_queries) *
                         (problem.head_dim + problem.value_dim + 16);

  Carver measure;
  ForwardBlock{problem, panels, measure};
  const Team team(context, heads * blocks, cycles);
  const Scratch<float> scratch(context, measure.used(), team.size());
  team.for_each([&](int64_t item, int member) {
    const Head head{item / blocks / problem.heads, item / blocks % problem.heads};
    // Under a causal mask the last block is the longest, so it goes first.
    const int32_t block = blocks - 1 - int32_t(item % blocks);
    Carver carver(scratch.get(member));
    ForwardBlock(problem, panels, carver)
        .compute(head, piece({0, queries}, 0, block_queries, block));
  });
}

}  // namespace ft::cpu::FT_ISA
