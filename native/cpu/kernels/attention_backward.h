// Attention's backward pass. Each block of queries walks its visible keys once, finishing its own
// dq and adding to float sums of dk and dv that all the blocks of a key head share.
//
// Those sums take the blocks in one fixed order. With key heads to spare, a thread takes a whole
// one. With few, its blocks run on different threads as a pipeline, each a tile of keys behind the
// one before. Both ways give the same bits, so `deterministic` costs nothing.
#pragma once

#include "cpu/kernels/attention_bias.h"
#include "cpu/kernels/attention_scores.h"
#include "cpu/simd/sums.h"

namespace ft::cpu::FT_ISA {

// Zeroes some positions of one key head's dk and dv.
inline void clear_key_gradients(const AttentionBackward& problem, int32_t entry, Span positions,
                                int32_t head) {
  clear_rows(problem.dk, problem.dtype, entry, positions, head, problem.head_dim);
  clear_rows(problem.dv, problem.dtype, entry, positions, head, problem.value_dim);
}

// The sums of dk and dv, [key, dim].
struct KeyGradients {
  Tile<float> dk, dv;

  static KeyGradients allocate(const AttentionBackward& problem, int64_t keys,
                               BumpAllocator& memory) {
    return {memory.tile(keys, problem.head_dim), memory.tile(keys, problem.value_dim)};
  }

  KeyGradients from(int64_t key) const { return {dk.from(key, 0), dv.from(key, 0)}; }

  void clear(int32_t keys) const {
    fill(dk.data, keys * dk.stride, 0.f);
    fill(dv.data, keys * dv.stride, 0.f);
  }

  // Also zeroes the gradients of the unused keys around the sequence.
  void write(const AttentionBackward& problem, const Head& head) const {
    const Sequence& sequence = head.sequence;
    const int32_t keys = sequence.band.keys;
    write_block(head.keys(problem.dk, 0), dk, keys, problem.head_dim);
    write_block(head.keys(problem.dv, 0), dv, keys, problem.value_dim);
    const Span room = key_room(problem, sequence.index);
    clear_key_gradients(problem, sequence.entry, {room.begin, sequence.first_key}, head.index);
    clear_key_gradients(problem, sequence.entry, {sequence.first_key + keys, room.end}, head.index);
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

  BackwardBlock(const AttentionBackward& problem, int32_t panels, BiasGradient& d_bias,
                const TableGradients& d_tables, BumpAllocator& memory)
      : problem_(problem),
        d_bias_(d_bias),
        d_tables_(d_tables),
        tile_(problem, memory),
        scorer_(problem, memory),
        dropout_(problem, memory),
        weights_(memory.tile(kTileKeys, kPanelQueries)),
        d_scores_(memory.tile(kTileKeys, kPanelQueries)),
        spare_(memory.tile(kPanelQueries,
                           greater(kTileKeys, greater(problem.head_dim, problem.value_dim)))) {
    for (int32_t index = 0; index < panels; ++index) {
      Panel& panel = panels_[index];
      panel.allocate(problem, memory);
      panel.d_out = memory.tile(problem.value_dim, kPanelQueries);
      panel.dq = memory.tile(problem.head_dim, kPanelQueries);
      panel.scaled_query_rows = memory.tile(kPanelQueries, problem.head_dim);
      panel.d_out_rows = memory.tile(kPanelQueries, problem.value_dim);
      panel.lse = PanelLse::allocate(memory);
      panel.softmax_d = memory.line(kPanelQueries);
    }
  }

  void compute(const Head& head, Span block, const KeyGradients& gradients, Turn turn) {
    const Band& band = head.sequence.band;
    const int32_t panels = ceil_div(block.size(), kPanelQueries);
    for (int32_t index = 0; index < panels; ++index) {
      start(panels_[index], head, piece(block, block.begin, kPanelQueries, index));
    }
    const Span visible = band.keys_of(block), tiles = visible.tiles(kTileKeys);
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      tile_.move_to(head, piece(visible, 0, kTileKeys, tile));
      turn.await(tile_.span.end);
      for_each_attending_panel(tile_, head, panels_, panels,
                               [&](const Panel& panel) { attend(panel, head, gradients); });
      turn.pass(tile_.span.end);
    }
    turn.await(band.keys);
    turn.pass(band.keys);
    for (int32_t index = 0; index < panels; ++index) finish(panels_[index], head);
  }

 private:
  struct Panel : QueryPanel {
    Tile<float> d_out, dq;                      // [dim, query]
    Tile<float> scaled_query_rows, d_out_rows;  // [query, dim]
    PanelLse lse;
    float* softmax_d;
  };

  void start(Panel& panel, const Head& head, Span queries) const {
    const int32_t count = queries.size();
    const int32_t head_dim = problem_.head_dim, value_dim = problem_.value_dim;
    panel.read(head, queries);
    read_padded(panel.scaled_query_rows, panel.scaled_queries.matrix().transposed(), count,
                head_dim);
    read_padded(panel.d_out_rows, head.queries(problem_.d_out, queries.begin), count, value_dim);
    read_padded(panel.d_out, panel.d_out_rows.matrix().transposed(), value_dim, count);
    fill(panel.dq.data, head_dim * kPanelQueries, 0.f);

    panel.lse.read(head, queries);
    fill(panel.softmax_d, kPanelQueries, 0.f);
    read_block(spare_, head.queries(problem_.out, queries.begin), count, value_dim);
    const int64_t first_row = head.row_index(queries.begin);
    for (int32_t i = 0; i < count; ++i) {
      const int64_t row = first_row + i;
      const float d_lse = problem_.d_lse ? problem_.d_lse[row] : 0.f;
      problem_.softmax_d[row] = float(dot(panel.d_out_rows[i], spare_[i], value_dim)) - d_lse;
      if (problem_.lse[row] != -kInfinity) panel.softmax_d[i] = problem_.softmax_d[row];
    }
  }

  void attend(const Panel& panel, const Head& head, const KeyGradients& gradients) const {
    const Span keys = panel.keys_in(head, tile_);
    const int32_t queries = panel.queries.size();
    const int32_t head_dim = problem_.head_dim, value_dim = problem_.value_dim;
    const auto [dk, dv] = gradients.from(keys.begin);

    scorer_.score(weights_, head, panel, tile_, keys);
    multiply({d_scores_, as_is(tile_.values_from(keys.begin)), panel.d_out, kNoAddend, keys.size(),
              queries, value_dim});
    if (problem_.dropout.state) {
      const Tile<float> factors = dropout_.draw(head, panel.queries, keys);
      multiply_elements(d_scores_, factors, keys.size(), queries);
      differentiate_softmax(panel, keys.size());
      multiply_elements(weights_, factors, keys.size(), queries);
    } else {
      differentiate_softmax(panel, keys.size());
    }
    if (problem_.d_bias.data) d_bias_.add(head, panel.queries, keys, d_scores_, spare_);
    scorer_.differentiate(d_scores_, head, panel.queries, keys, d_tables_);
    multiply({panel.dq, transposed(tile_.keys_from(keys.begin)), d_scores_, panel.dq, head_dim,
              queries, keys.size()});
    multiply({dk, as_is(d_scores_), panel.scaled_query_rows, dk, keys.size(), head_dim, queries});
    multiply({dv, as_is(weights_), panel.d_out_rows, dv, keys.size(), value_dim, queries});
  }

  // Turns the scores into weights, and the gradient of the weights into that of the scores.
  void differentiate_softmax(const Panel& panel, int32_t keys) const {
    for (int32_t lane = 0; lane < panel.queries.size(); lane += kLanes) {
      const Floats lse = load(panel.lse.rounded + lane), residual = load(panel.lse.residual + lane);
      const Floats softmax_d = load(panel.softmax_d + lane);
      const Tile<float> weights = weights_.from(0, lane), d_scores = d_scores_.from(0, lane);
      for (int32_t key = 0; key < keys; ++key) {
        const Floats weight = weight_of(load(weights[key]) - lse - residual);
        store(weights[key], weight);
        store(d_scores[key], weight * (load(d_scores[key]) - softmax_d));
      }
    }
  }

  void finish(const Panel& panel, const Head& head) const {
    const Span queries = panel.queries;
    scale_tile(panel.dq, problem_.head_dim, queries.size(), problem_.scale);
    write_transposed(head.queries(problem_.dq, queries.begin), panel.dq, queries.size(),
                     problem_.head_dim, spare_);
  }

  const AttentionBackward& problem_;
  BiasGradient& d_bias_;
  const TableGradients& d_tables_;
  KeyTile tile_;
  Scorer scorer_;
  DropoutTile dropout_;
  Tile<float> weights_, d_scores_, spare_;
  Panel panels_[kMaxPanels];
};

// Zeroes the gradients that no sequence answers for.
inline void clear_padding(const AttentionBackward& problem) {
  for_padding_queries(problem, [&](Span rows) {
    for (int32_t head = 0; head < problem.heads; ++head) {
      clear_rows(problem.dq, problem.dtype, 0, rows, head, problem.head_dim);
      fill(problem.softmax_d + problem.row_index(0, head, rows.begin), rows.size(), 0.f);
    }
  });
  if (!problem.key_offsets || problem.sequences > 0) return;
  for (int32_t head = 0; head < problem.kv_heads; ++head) {
    clear_key_gradients(problem, 0, {0, problem.keys}, head);
  }
}

// Whole heads keep their sums in one core's cache, so they win unless they leave threads idle. A
// short sequence's heads count for as much of a long one's as they cost.
inline bool leaves_threads_idle(const AttentionBackward& problem, const SequenceSizes& sizes,
                                int threads) {
  const int64_t heads = int64_t(problem.kv_heads * sizes.cycles / sizes.most_cycles + 0.5);
  return 4 * (round_up(heads, threads) - heads) > heads;
}

inline void run(Context& context, const AttentionBackward& problem) {
  check_sequences(problem);
  clear_padding(problem);
  const int32_t kv_heads = problem.kv_heads;
  if (problem.sequences == 0 || kv_heads == 0) return;
  const SequenceSizes sizes(problem);
  const int32_t group = problem.group_size();
  const int32_t panels =
      greater(1, lesser(BackwardBlock::kMaxPanels, ceil_div(sizes.most_queries, kPanelQueries)));
  const int32_t block_queries = panels * kPanelQueries;
  // A step is one block of one query head, and a stage is the steps that one item takes.
  const auto steps_of = [=](int32_t queries) {
    return int64_t(ceil_div(queries, block_queries)) * group;
  };
  const bool pipelined =
      steps_of(sizes.most_queries) > 1 && leaves_threads_idle(problem, sizes, context.threads());
  const ItemList items(context, problem, [&](const Band& band) {
    return kv_heads * (pipelined ? greater<int64_t>(steps_of(band.queries), 1) : 1);
  });
  const int64_t dims = int64_t(problem.heads) * (3 * problem.head_dim + 2 * problem.value_dim + 32);
  const Team team(context, items.size(), sizes.item_cycles(items.size(), dims));

  // In a pipeline every key has sums of its own. Otherwise a thread reuses one head's worth.
  const int64_t summed_keys = pipelined ? int64_t(problem.batch) * problem.keys : sizes.most_keys;
  BiasGradient d_bias(problem.d_bias);
  const TableGradients d_tables(context, problem);
  BumpAllocator block_size, sums_size;
  BackwardBlock{problem, panels, d_bias, d_tables, block_size};
  KeyGradients::allocate(problem, summed_keys, sums_size);
  const Scratch<float> buffers(context, block_size.used(), team.size());
  const Scratch<float> sums(context, sums_size.used(), pipelined ? kv_heads : team.size());
  const int64_t turns = pipelined ? items.size() : 0;
  const Scratch<Progress> progress(context, turns);
  for (int64_t turn = 0; turn < turns; ++turn) progress.get()[turn].count = 0;

  // Neighbouring items belong to different key heads, so that they seldom wait for each other.
  team.for_each([&](int64_t number, int member) {
    const auto [sequence, index, count] = items[number];
    const Head key_head{problem, sequence, int32_t(index % kv_heads)};
    const int64_t stage = index / kv_heads, stages = count / kv_heads;
    const int64_t stage_steps = steps_of(sequence.band.queries) / stages;
    BumpAllocator own_buffers(buffers.get(member)),
        own_sums(sums.get(pipelined ? key_head.index : member));
    BackwardBlock block(problem, panels, d_bias, d_tables, own_buffers);
    const KeyGradients gradients =
        KeyGradients::allocate(problem, summed_keys, own_sums)
            .from(pipelined ? int64_t(sequence.entry) * problem.keys + sequence.first_key : 0);
    const Turn turn{stage > 0 ? progress.get() + number - kv_heads : nullptr,
                    pipelined ? progress.get() + number : nullptr};

    if (stage == 0) gradients.clear(sequence.band.keys);
    for (int64_t step = stage * stage_steps; step < (stage + 1) * stage_steps; ++step) {
      const Head head{problem, sequence, key_head.index * group + int32_t(step % group)};
      const Span rows = piece({0, sequence.band.queries}, 0, block_queries, int32_t(step / group));
      block.compute(head, rows, gradients, turn);
    }
    if (stage == stages - 1) gradients.write(problem, key_head);
  });
  d_tables.finish();
}

}  // namespace ft::cpu::FT_ISA
