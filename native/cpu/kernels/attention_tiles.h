// What the two passes of attention share: the tiling, and the staging of queries and keys.
//
// A tile is held transposed, [key, query], so that each lane belongs to one query. The softmax then
// needs no sums across lanes, and keys and values enter the products as broadcast scalars, which
// suits any head dim and any number of keys without padding.
#pragma once

#include "common/mods.h"
#include "cpu/kernels/attention_sequences.h"
#include "cpu/simd/product.h"

namespace ft::cpu::FT_ISA {

// A tile of scores is kTileKeys by one panel of queries: 16 KiB, half of a small L1. The panels of
// a block share each copy of a tile's keys and values.
inline constexpr int32_t kTileKeys = 64, kPanelQueries = 64;

// Hands out the parts of one thread's scratch. With no memory it only measures them.
class BumpAllocator {
 public:
  explicit BumpAllocator(float* memory = nullptr) : memory_(memory) {}

  int64_t used() const { return used_; }

  Tile<float> tile(int64_t rows, int64_t columns) {
    const Tile<float> part{memory_ ? memory_ + used_ : nullptr, round_up(columns, kLanes)};
    used_ += rows * part.stride;
    return part;
  }

  float* line(int64_t count) { return tile(1, count).data; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// The segment ids of a run of positions, and their extremes. Without segments, all are 0.
struct Segments {
  const int32_t* ids;
  int32_t least, greatest;

  static Segments of(const int32_t* all, int64_t first, int32_t count) {
    if (!all || count == 0) return {};
    Segments run{all + first, INT32_MAX, INT32_MIN};
    for (int32_t i = 0; i < count; ++i) {
      run.least = lesser(run.least, run.ids[i]);
      run.greatest = greater(run.greatest, run.ids[i]);
    }
    return run;
  }

  bool may_match(const Segments& other) const {
    return least <= other.greatest && other.least <= greatest;
  }

  bool all_match(const Segments& other) const {
    return least == other.greatest && other.least == greatest;
  }
};

// Dense float copies of one tile's keys and values. Even floats are worth copying: a head's rows
// tend to lie a large power of two apart, where they would fight over a few sets of the cache.
class KeyTile {
 public:
  Span span{};
  Segments segments{};

  KeyTile(const AttentionProblem& problem, BumpAllocator& memory)
      : keys_(memory.tile(kTileKeys, problem.head_dim)),
        values_(memory.tile(kTileKeys, problem.value_dim)) {}

  // Reads no key yet, as the segments may show that none is wanted.
  void move_to(const Head& head, Span positions) {
    const int64_t origin =
        int64_t(head.sequence.entry) * head.problem.keys + head.sequence.first_key;
    span = positions;
    segments = Segments::of(head.problem.key_segments, origin + span.begin, span.size());
  }

  void read_keys(const Head& head) const {
    read(keys_, head, head.problem.k, head.problem.head_dim);
  }

  void read_values(const Head& head) const {
    read(values_, head, head.problem.v, head.problem.value_dim);
  }

  Tile<float> keys_from(int32_t key) const { return keys_.from(key - span.begin, 0); }
  Tile<float> values_from(int32_t key) const { return values_.from(key - span.begin, 0); }

 private:
  void read(Tile<float> to, const Head& head, const HeadTensor& tensor, int32_t dims) const {
    const Pages& pages = head.problem.pages;
    if (!pages.table) return read_block(to, head.keys(tensor, span.begin), span.size(), dims);
    for (int32_t done = 0; done < span.size();) {
      const int32_t position = head.sequence.first_key + span.begin + done;
      const int32_t page = page_of(pages, head.sequence.index, position),
                    slot = position % pages.size;
      const int32_t count = lesser(pages.size - slot, span.size() - done);
      read_block(to.from(done, 0), rows_of(tensor, head.problem.dtype, page, slot, head.index),
                 count, dims);
      done += count;
    }
  }

  Tile<float> keys_, values_;
};

inline void scale_tile(Tile<float> tile, int32_t rows, int32_t columns, float factor) {
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t i = 0; i < columns; i += kLanes)
      store(tile[row] + i, load(tile[row] + i) * factor);
  }
}

// What the mask mod leaves of some scores: all, if there is none.
inline BlockKind block_kind(const Head& head, Span queries, Span keys) {
  const Mods* const mods = head.problem.mods;
  if (!mods || mods->mask.step_count == 0) return BlockKind::Full;
  return mods->blocks.kind_of(head.sequence, {head.index, head.index + 1}, queries, keys);
}

// Up to kPanelQueries queries, times the scale. Both passes start from this, so the backward pass
// meets the very scores that `lse` was made from.
struct QueryPanel {
  Span queries;
  Segments segments;
  Tile<float> scaled_queries;  // [dim, query]

  void allocate(const AttentionProblem& problem, BumpAllocator& memory) {
    scaled_queries = memory.tile(problem.head_dim, kPanelQueries);
  }

  void read(const Head& head, Span positions) {
    const AttentionProblem& problem = head.problem;
    const int64_t origin =
        int64_t(head.sequence.entry) * problem.queries + head.sequence.first_query;
    queries = positions;
    segments = Segments::of(problem.query_segments, origin + queries.begin, queries.size());
    const Matrix q = head.queries(problem.q, queries.begin);
    read_padded(scaled_queries, q.transposed(), problem.head_dim, queries.size());
    scale_tile(scaled_queries, problem.head_dim, queries.size(), problem.scale);
  }

  Span keys_in(const Head& head, const KeyTile& tile) const {
    return overlap(tile.span, head.sequence.band.keys_of(queries));
  }

  bool may_see(const Head& head, const KeyTile& tile) const {
    const Span keys = keys_in(head, tile);
    return !keys.empty() && segments.may_match(tile.segments) &&
           block_kind(head, queries, keys) != BlockKind::Empty;
  }
};

// Calls `visit(panel)` for each panel that may see `tile`, which is read only if there is one.
template <class Panel, class Visitor>
FT_INLINE void for_each_attending_panel(const KeyTile& tile, const Head& head, const Panel* panels,
                                        int32_t count, const Visitor& visit) {
  bool is_read = false;
  for (int32_t index = 0; index < count; ++index) {
    if (!panels[index].may_see(head, tile)) continue;
    if (!is_read) {
      tile.read_keys(head.key_head());
      tile.read_values(head.key_head());
      is_read = true;
    }
    visit(panels[index]);
  }
}

// Each query's Lse in a panel.
struct PanelLse {
  float *rounded, *residual;

  static PanelLse allocate(BumpAllocator& memory) {
    return {memory.line(kPanelQueries), memory.line(kPanelQueries)};
  }

  // +infinity gives weights of 0, to spare lanes and to queries that see no key.
  void read(const Head& head, Span queries) const {
    const int64_t first = head.row_index(queries.begin);
    for (int32_t i = 0; i < kPanelQueries; ++i) {
      const Lse lse = i < queries.size() ? head.problem.load_lse(first + i) : Lse::none();
      rounded[i] = lse.rounded == -kInfinity ? kInfinity : lse.rounded;
      residual[i] = lse.residual;
    }
  }
};

// Stores `from` [dim, query] into `to` [query, dim], by way of `spare` if it needs narrowing.
inline void write_transposed(const Matrix& to, Tile<float> from, int32_t queries, int32_t dims,
                             Tile<float> spare) {
  const bool direct = to.origin.dtype == DType::Float32;
  const Tile<float> rows{direct ? static_cast<float*>(to.origin.data) : spare.data,
                         direct ? to.row_stride : spare.stride};
  read_block(rows, from.matrix().transposed(), queries, dims);
  if (!direct) write_block(to, rows, queries, dims);
}

// e^x for a score less its row's maximum or lse, within 3e-7 of the largest weight. Weights below
// 2^-100 become 0: they add nothing, and would make subnormal products, which are very slow.
FT_INLINE Floats weight_of(Floats x) {
  // Adding this rounds to a whole number, and leaves that number's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x * kLog2E + kRounder;
  const Floats f = x * kLog2E - (rounded - kRounder);
  const Floats power = elementary::polynomial(f, 1.f, 0.693147004f, 0.240222469f, 0.0555071123f,
                                              0.00967129413f, 0.00132694072f);
  return x < -100 * kLn2 ? Floats{} : power * Floats(Words(rounded) << 23);
}

}  // namespace ft::cpu::FT_ISA
