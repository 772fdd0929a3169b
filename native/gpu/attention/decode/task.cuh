// Which rows and which keys a decoding block takes.
#pragma once

#include "common/score.h"
#include "gpu/attention/portable/tiles.cuh"
#include "gpu/report.cuh"

namespace ft::portable::decoding {

// A key head's rows are its group's queries, heads fastest, so that a tile spans few positions and
// its band is narrow.
FT_INLINE int64_t packed_rows(const AttentionProblem& p) {
  return int64_t(p.queries) * p.group_size();
}

// How many tiles of rows a launch has, for one key head and split. A packed sequence starts a tile
// of its own wherever it begins, so each one leaves a spare.
FT_INLINE int64_t count_row_tiles(const AttentionProblem& p, int rows) {
  const int64_t even = ceil_div(packed_rows(p), rows);
  return p.query_offsets ? even + p.sequences : even;
}

struct Row {
  int32_t query, head;
  bool exists;
};

// For a variant that takes all of a task's queries at once, and reads its tiles whole.
struct WholeTask {
  static constexpr bool kHasFloat8Cache = false;

  FT_DEVICE bool has_query(int32_t) const { return true; }
  FT_DEVICE bool reads_key(int32_t) const { return true; }
};

// The usual variant, whose keys are one range. mod_variant.cuh and invariant.cuh have the others.
struct BuiltInVariant : WholeTask {
  struct Arguments {};
  static constexpr bool kGenerated = false;

  FT_DEVICE explicit BuiltInVariant(const Arguments&) {}

  // The keys for the splits to share out.
  template <int kKeys>
  FT_DEVICE Span start(const Sequence&, int32_t, Span visible) {
    return visible;
  }

  // Where the first tile of those that lie `ahead` begins, and where the keys to be read end.
  template <int kKeys>
  FT_DEVICE Span keys_at(Span ahead) const {
    return ahead;
  }

  template <class Scores>
  FT_DEVICE void modify(Scores&, const Row*, int32_t) const {}
};

struct Float8CacheVariant : BuiltInVariant {
  static constexpr bool kHasFloat8Cache = true;
  using BuiltInVariant::BuiltInVariant;
};

template <class Shape>
struct Task {
  typename Shape::Variant variant;
  Sequence sequence;
  int32_t kv_head, split;
  Span splits;          // Those of its rows, as the partials number them.
  int32_t parts_entry;  // And the entry that its rows have there.
  Span queries, keys;
  // Where warps share out the keys, a block may take 2^head_bits key heads from `kv_head` on. Their
  // rows stand in one tile, and each head has an equal run of the warps.
  int32_t head_bits = 0;

  // Key heads run fastest, since theirs are neighbours in a cache's rows; then the row tiles that
  // read the same keys, the longest under a causal mask first. Where all blocks run at once, the
  // row tiles run slowest, which spreads the full ones evenly over the multiprocessors.
  FT_DEVICE Task(const AttentionProblem& p, int32_t row_tiles, int32_t count,
                 const typename Shape::Variant::Arguments& arguments, bool is_one_wave = false)
      : variant(arguments), splits{0, count}, group_(p.group_size()) {
    uint32_t index = blockIdx.x;
    const auto take = [&](uint32_t base) {
      const int32_t digit = index % base;
      index /= base;
      return digit;
    };
    kv_head = take(p.kv_heads);
    // Warps share out keys only where there is one tile, which spares the first loads some
    // divisions.
    int32_t tile = Shape::kSharesKeys || is_one_wave ? 0 : row_tiles - 1 - take(row_tiles);
    split = take(count);
    if (!Shape::kSharesKeys && is_one_wave) {
      const int32_t entry = take(p.batch);
      tile = index, index = entry;
    }
    if (!Shape::kSharesKeys && p.query_offsets) {
      sequence = p.last_sequence_by(tile, [&](const Sequence& of) { return first_tile(of); });
      tile = tile < first_tile(sequence) ? row_tiles : tile - first_tile(sequence);
    } else {
      sequence = p.sequence(index);
    }

    const uint32_t first_row = uint32_t(tile) * Shape::kRows;
    queries.begin = int32_t(first_row / group_);
    first_member_ = int32_t(first_row % group_);
    queries.end = Shape::kSharesKeys
                      ? p.queries
                      : lesser(queries.begin + ceil_div(first_member_ + Shape::kRows, group_),
                               sequence.band.queries);
    const Span visible =
        !Shape::kSharesKeys && queries.empty() ? Span{0, 0} : sequence.band.keys_of(queries);
    keys = share_of(variant.template start<Shape::kKeys>(sequence, kv_head, visible), count);
    parts_entry = sequence.entry;
  }

  // For all of its key heads' rows, which fit one tile.
  FT_DEVICE Task(const AttentionProblem& p, const Sequence& sequence, int32_t kv_head,
                 int32_t head_bits, Span keys, int32_t split, Span splits)
      : variant(typename Shape::Variant::Arguments{}),
        sequence(sequence),
        kv_head(kv_head),
        split(split),
        splits(splits),
        parts_entry(0),
        queries{0, p.queries},
        keys(keys),
        head_bits(head_bits),
        group_(p.group_size() << head_bits),
        first_member_(0) {}

  // For one of the block's threads.
  FT_DEVICE void report_sequence(const AttentionProblem& p, Fault* record) const {
    if (split > splits.begin) return;
    const Fault fault = sequence_fault(p, sequence.index);
    if (fault.kind != Fault::None) gpu::report(record, fault);
  }

  FT_DEVICE Span keys_at(Span ahead) const { return variant.template keys_at<Shape::kKeys>(ahead); }

  FT_DEVICE Row row(int index) const {
    const uint32_t member = first_member_ + index;
    const int32_t query = queries.begin + member / group_;
    return {query, kv_head * (group_ >> head_bits) + int32_t(member % group_),
            query < queries.end && variant.has_query(query)};
  }

  // Of a tile.
  FT_DEVICE int32_t count_keys() const { return Shape::kKeys >> head_bits; }

  // Of the key that a row of the ring's slots holds.
  FT_DEVICE int place_in_tile(int row) const {
    return Shape::kSharesKeys ? row & (count_keys() - 1) : row;
  }

  // The one whose keys the warp reads.
  FT_DEVICE int32_t own_kv_head() const {
    return kv_head + (warp_index() << head_bits) / Shape::kWarps;
  }

  // The next two are for a block whose warps share out the keys.
  FT_DEVICE int count_rows() const { return queries.end * group_; }

  FT_DEVICE Span warps_of(uint32_t row) const {
    const int count = Shape::kWarps >> head_bits;
    const int first = (row % group_ << head_bits) / group_ * count;
    return {first, first + count};
  }

  FT_DEVICE bool has_rows_from(int index) const { return row(index).query < queries.end; }

  // A row's position in the tensors. Packed queries never take the shape whose warps share keys.
  FT_DEVICE int32_t position_of(Row row) const {
    return Shape::kSharesKeys ? row.query : sequence.first_query + row.query;
  }

 private:
  FT_DEVICE int32_t first_tile(const Sequence& packed) const {
    return int32_t(uint32_t(packed.first_query) * group_ / Shape::kRows) + packed.index;
  }

  // Whole tiles, counted from the first visible key so that none before it is ever read.
  FT_DEVICE Span share_of(Span visible, uint32_t count) const {
    const uint32_t tiles = ceil_div(visible.size(), Shape::kKeys);
    const auto start = [&](uint32_t of) {
      return int32_t(tiles / count * of + lesser(of, tiles % count)) * Shape::kKeys;
    };
    return visible.part(start(split), start(split + 1));
  }

  int32_t group_, first_member_;
};

}  // namespace ft::portable::decoding
