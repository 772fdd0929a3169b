// The probabilities behind a forward pass, from the very tiles and dropout draws that it used.
#pragma once

#include "cpu/kernels/attention_scores.h"

namespace ft::cpu::FT_ISA {

// One thread's buffers, and the work on one panel.
class WeightsBlock {
 public:
  WeightsBlock(const AttentionWeights& problem, BumpAllocator& memory)
      : problem_(problem),
        tile_(problem, memory),
        scorer_(problem, memory),
        dropout_(problem, memory),
        weights_(memory.tile(kTileKeys, kPanelQueries)),
        lse_(PanelLse::allocate(memory)) {
    panel_.allocate(problem, memory);
  }

  // `out` is the head's [query, key], and holds zeros.
  void compute(const Head& head, Span queries, Tile<float> out) {
    panel_.read(head, queries);
    lse_.read(head, queries);
    const Span columns{0, lesser(head.sequence.band.keys, problem_.columns)};
    for (int32_t tile = 0; tile < ceil_div(columns.end, kTileKeys); ++tile) {
      const Span keys = piece(columns, 0, kTileKeys, tile);
      fill(weights_.data, kTileKeys * kPanelQueries, 0.f);
      tile_.move_to(head, overlap(keys, head.sequence.band.keys_of(queries)));
      if (panel_.may_see(head, tile_)) weigh(head, weights_.from(tile_.span.begin - keys.begin, 0));
      if (problem_.dropout.state) mark_dropped(head, keys);
      read_block(out.from(queries.begin, keys.begin), weights_.matrix().transposed(),
                 queries.size(), keys.size());
    }
  }

 private:
  void weigh(const Head& head, Tile<float> weights) const {
    tile_.read_keys(head.key_head());
    scorer_.score(weights, head, panel_, tile_, tile_.span);
    change_tile(weights, tile_.span.size(), panel_.queries.size(),
                [&](Floats x, int32_t, int32_t lane) {
                  return weight_of(x - load(lse_.rounded + lane) - load(lse_.residual + lane));
                });
  }

  void mark_dropped(const Head& head, Span keys) const {
    const Tile<float> factors = dropout_.draw(head, panel_.queries, keys);
    change_tile(weights_, keys.size(), panel_.queries.size(),
                [=](Floats x, int32_t key, int32_t lane) {
                  return load(factors[key] + lane) == 0.f ? -x : x;
                });
  }

  const AttentionWeights& problem_;
  QueryPanel panel_;
  KeyTile tile_;
  Scorer scorer_;
  DropoutTile dropout_;
  Tile<float> weights_;
  PanelLse lse_;
};

inline void run(Context& context, const AttentionWeights& problem) {
  check_sequences(problem);
  const int64_t area = int64_t(problem.rows) * problem.columns;
  if (area == 0) return;
  BumpAllocator measure;
  WeightsBlock{problem, measure};
  const Team team(context, int64_t(problem.sequences) * problem.heads, area);
  const Scratch<float> scratch(context, measure.used(), team.size());
  team.for_each([&](int64_t item, int member) {
    const Head head{problem, problem.sequence(int32_t(item / problem.heads)),
                    int32_t(item % problem.heads)};
    const Tile<float> out{problem.weights + item * area, problem.columns};
    fill(out.data, area, 0.f);
    BumpAllocator memory(scratch.get(member));
    WeightsBlock block(problem, memory);
    const Span rows{0, lesser(head.sequence.band.queries, problem.rows)};
    for (int32_t panel = 0; panel < ceil_div(rows.end, kPanelQueries); ++panel) {
      block.compute(head, piece(rows, 0, kPanelQueries, panel), out);
    }
  });
}

}  // namespace ft::cpu::FT_ISA
