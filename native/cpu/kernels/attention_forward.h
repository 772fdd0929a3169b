// Attention's forward pass: each block of queries walks its visible keys with an online softmax.
#pragma once

#include "cpu/kernels/attention_float8.h"
#include "cpu/kernels/attention_scores.h"

namespace ft::cpu::FT_ISA {

// One thread's buffers, and the work on one block.
class ForwardBlock {
 public:
  static constexpr int32_t kMaxPanels = 8;  // As many as stay in a 512 KiB L2, at 64 dims.

  ForwardBlock(const AttentionForward& problem, int32_t panels, FaultRecord& faults,
               BumpAllocator& memory)
      : problem_(problem),
        tile_(problem, memory),
        scorer_(problem, memory, &faults),
        dropout_(problem, memory),
        scores_(memory.tile(kTileKeys, kPanelQueries)),
        spare_(memory.tile(kPanelQueries, problem.value_dim)) {
    for (int32_t index = 0; index < panels; ++index) {
      Panel& panel = panels_[index];
      panel.allocate(problem, memory);
      panel.output = memory.tile(problem.value_dim, kPanelQueries);
      panel.maximum = memory.line(kPanelQueries);
      panel.total = memory.line(kPanelQueries);
    }
  }

  // Tiles of keys are counted from the start of `keys`, which must hold all that the block sees.
  void compute(const Head& head, Span block, Span keys) {
    const int32_t panels = ceil_div(block.size(), kPanelQueries);
    for (int32_t index = 0; index < panels; ++index) {
      start(panels_[index], head, piece(block, block.begin, kPanelQueries, index));
    }
    const Span band = head.sequence.band.keys_of(block);
    const Span within = keys.part(band.begin - keys.begin, band.end - keys.begin);
    const Span tiles = Span{within.begin - keys.begin, within.end - keys.begin}.tiles(kTileKeys);
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tile_.move_to(head, piece(within, keys.begin, kTileKeys, tile));
      for_each_attending_panel(tile_, head, panels_, panels,
                               [&](const Panel& panel) { attend(panel, head); });
    }
    for (int32_t index = 0; index < panels; ++index) finish(panels_[index], head);
  }

  // Takes each run of one segment's queries by itself, so that where a segment lies cannot change
  // the order of its sums.
  void compute_segments(const Head& head, Span block) {
    const Sequence& sequence = head.sequence;
    const int32_t* const query_ids =
        problem_.query_segments + int64_t(sequence.entry) * problem_.queries + sequence.first_query;
    const int32_t* const key_ids =
        problem_.key_segments + int64_t(sequence.entry) * problem_.keys + sequence.first_key;
    for (Span run{block.begin, block.begin}; run.end < block.end; run.begin = run.end) {
      const int32_t id = query_ids[run.begin];
      while (run.end < block.end && query_ids[run.end] == id) ++run.end;
      Span keys{0, sequence.band.keys};
      while (!keys.empty() && key_ids[keys.begin] != id) ++keys.begin;
      compute(head, run, keys);
    }
  }

 private:
  struct Panel : QueryPanel {
    Tile<float> output;      // [dim, query]
    float *maximum, *total;  // Of each query's scores and weights so far.
  };

  // A sink is a first key whose value is 0.
  void start(Panel& panel, const Head& head, Span queries) const {
    panel.read(head, queries);
    fill(panel.output.data, problem_.value_dim * kPanelQueries, 0.f);
    fill(panel.maximum, kPanelQueries, problem_.sinks ? problem_.sinks[head.index] : -kInfinity);
    fill(panel.total, kPanelQueries, problem_.sinks ? 1.f : 0.f);
  }

  void attend(const Panel& panel, const Head& head) const {
    const Span keys = panel.keys_in(head, tile_);
    scorer_.score(scores_, head, panel, tile_, keys);
    for (int32_t lane = 0; lane < panel.queries.size(); lane += kLanes) {
      absorb(panel, lane, keys.size());
    }
    if (problem_.dropout.state) {
      multiply_elements(scores_, dropout_.draw(head, panel.queries, keys), keys.size(),
                        panel.queries.size());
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

  void finish(const Panel& panel, const Head& head) const {
    const Span queries = panel.queries;
    for (int32_t lane = 0; lane < queries.size(); lane += kLanes) {
      const Floats total = load(panel.total + lane);
      scale_output(panel, lane, total == 0.f ? Floats{} : 1.f / total);
    }
    write_transposed(head.queries(problem_.out, queries.begin), panel.output, queries.size(),
                     problem_.value_dim, spare_);
    const int64_t first_row = head.row_index(queries.begin);
    for (int32_t i = 0; i < queries.size(); ++i)
      if (problem_.lse)
        problem_.store_lse(first_row + i, Lse::of(panel.maximum[i], logf(panel.total[i])));
  }

  const AttentionForward& problem_;
  KeyTile tile_;
  Scorer scorer_;
  DropoutTile dropout_;
  Tile<float> scores_, spare_;
  Panel panels_[kMaxPanels];
};

inline void run(Context& context, const AttentionForward& problem) {
  require(!problem.is_wide(), "head dims of up to 256, on the CPU");
  if (problem.key_dtype() == DType::Float8) return attend_widened(context, problem, run);
  check_sequences(problem);
  for_padding_queries(problem, [&](Span rows) {
    for (int32_t head = 0; head < problem.heads; ++head) {
      clear_rows(problem.out, problem.dtype, 0, rows, head, problem.value_dim);
      for (int32_t query = rows.begin; problem.lse && query < rows.end; ++query)
        problem.store_lse(problem.row_index(0, head, query), Lse::none());
    }
  });
  const SequenceSizes sizes(problem);
  if (problem.heads == 0 || sizes.most_queries == 0) return;

  // Blocks shrink until every thread has several. No query's result depends on their size.
  const int64_t heads = int64_t(problem.batch) * problem.heads;
  int32_t panels = lesser(ForwardBlock::kMaxPanels, ceil_div(sizes.most_queries, kPanelQueries));
  while (panels > 1 &&
         heads * ceil_div(problem.queries, panels * kPanelQueries) < 4 * context.threads()) {
    panels /= 2;
  }
  const int32_t block_queries = panels * kPanelQueries;
  const ItemList items(context, problem, [&](const Band& band) {
    return int64_t(problem.heads) * ceil_div(band.queries, block_queries);
  });
  const int64_t dims = int64_t(problem.heads) * (problem.head_dim + problem.value_dim + 16);

  const bool by_segment =
      context.batch_invariant && problem.query_segments && !problem.mods && !problem.dropout.state;
  FaultRecord faults;
  BumpAllocator measure;
  ForwardBlock{problem, panels, faults, measure};
  const Team team(context, items.size(), sizes.item_cycles(items.size(), dims));
  const Scratch<float> scratch(context, measure.used(), team.size());
  team.for_each([&](int64_t number, int member) {
    const ItemList::Item item = items[number];
    const int64_t blocks = item.count / problem.heads;
    const Head head{problem, item.sequence, int32_t(item.index / blocks)};
    // Under a causal mask the last block is the longest, so it goes first.
    const int32_t block = int32_t(blocks - 1 - item.index % blocks);
    BumpAllocator memory(scratch.get(member));
    ForwardBlock worker(problem, panels, faults, memory);
    const Span queries = piece({0, item.sequence.band.queries}, 0, block_queries, block);
    if (by_segment) return worker.compute_segments(head, queries);
    worker.compute(head, queries, {0, item.sequence.band.keys});
  });
  faults.raise();
}

}  // namespace ft::cpu::FT_ISA
