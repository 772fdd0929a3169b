// The parameters of the attention kernels, for every backend and path.
//
// A score goes through: scale, softcap, bias and ALiBi, the masks (band, segments, a bool bias),
// softmax with the sink, dropout. common/score.h does that for one element, and is the definition.
// With mods, the score mod stands for softcap, bias and ALiBi, and the mask mod is one more mask.
#pragma once

#include "common/band.h"
#include "common/dtype.h"
#include "common/lse.h"
#include "common/philox.h"

namespace ft {

inline constexpr int kMaxHeadDim = 256;
// Of the forward pass on Hopper, in 16 bits, with no option but the band, sinks, lengths and pages.
inline constexpr int kMaxWideHeadDim = 576, kMaxWideValueDim = 512;

// A tensor seen as [batch, position, head, dim]. Strides count elements and may be 0 in an input.
// An output's `dim_stride` is 1.
struct HeadTensor {
  void* data;
  int64_t batch_stride, position_stride, head_stride, dim_stride;

  FT_INLINE int64_t offset(int64_t batch, int64_t position, int64_t head) const {
    return batch * batch_stride + position * position_stride + head * head_stride;
  }
};

// A tensor seen as [batch, head, query, key], with stride 0 where it broadcasts. Optional.
struct ScoreTensor : Array {
  int64_t batch_stride, head_stride, query_stride, key_stride;

  FT_INLINE int64_t offset(int64_t batch, int64_t head, int64_t query, int64_t key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

// Causal masks and windows, before the lengths are known.
struct Reach {
  int32_t left,
      right;      // Keys that a query sees on each side of its diagonal; kMaxSequence for all.
  bool top_left;  // The diagonal starts at the first key. Otherwise it ends at the last.
};

// One attention problem of a batch. Masks, ALiBi and dropout count positions from its start.
struct Sequence {
  int32_t index;
  int32_t entry;                   // Its batch index in the tensors: 0 where they are packed.
  int32_t first_query, first_key;  // Where it starts in them.
  Band band;                       // Its lengths, and what sees what.
  int32_t diagonal;                // key - query on the diagonal.
};

// A cache in pages: k and v are [count, size, head, dim], and key j of sequence s lies in page
// table[s * per_sequence + j / size]. A page outside [0, count) is a Fault::Page.
struct Pages {
  const int32_t* table;  // Optional.
  int32_t count, size, per_sequence;
};

struct AttentionDropout {
  const RandomState* state;            // Null for no dropout.
  uint32_t threshold;                  // The probability, out of 2^32.
  float scale;                         // 1 / (1 - probability)
  int32_t first_sequence, first_head;  // Of a shard, in the whole.
};

// What the elements of Float8 q, k and v stand to be multiplied by. Each is [sequences, kv_heads]
// and dense, or null for 1, and may hold any finite numbers.
struct Descale {
  const float *q, *k, *v;
};

struct Mods;  // In common/mods.h.

// What the two passes share. Any of `batch`, `sequences`, `queries` and `keys` may be 0.
//
// Lengths, offsets and pages lie in device memory, and may hold anything. Kernels reach them only
// through `sequence`, which clamps them into the tensors; `sequence_fault` says what to report.
// Rows outside a sequence's lengths may hold NaN, and must not reach its results.
struct AttentionProblem {
  // Of every HeadTensor; but Float8 is that of q, k and v, and `out` is then BFloat16. A Float8
  // problem is an AttentionForward with no option but the band, or on Hopper ragged sequences.
  DType dtype;
  AttentionPath path;
  int32_t batch, queries,
      keys;           // The tensors' sizes. Packed: 1 and the totals. Paged: all that a row spans.
  int32_t sequences;  // `batch`, unless packed.
  int32_t heads, kv_heads;
  int32_t head_dim, value_dim;  // From 1 to kMaxHeadDim, unless `is_wide`.
  Reach reach;
  float scale;    // Any finite number.
  float softcap;  // Positive, or 0 for none.
  HeadTensor q, k, v, out;
  float *lse, *lse_residual;  // The two parts of each Lse: [batch, heads, queries], sink included.

  // Each of these is optional.
  // [sequences + 1]: packed. Keys have offsets wherever queries do, unless they are in pages.
  const int32_t *query_offsets, *key_offsets;
  const int32_t* key_lengths;  // [sequences]: only so many keys count.
  const int32_t* key_starts;   // [sequences]: and of those, not the first so many.
  const int32_t *query_segments,
      *key_segments;    // [batch, queries] and [batch, keys], both or neither.
  const float* slopes;  // [sequences, heads], dense.
  const float* sinks;   // [heads]
  ScoreTensor bias;     // Floating or Bool. Indexed by the tensors' positions, as the segments are.
  AttentionDropout dropout;
  Pages pages;  // Forward only. Where queries are packed, never with segments or a bias.
  // In host memory. Never with softcap, slopes or a bias.
  const Mods* mods;
  Descale descale;  // Only for what is Float8.
  // Whether k and v are Float8 under 16-bit queries. Only NVIDIA's decoding kernels since Ampere
  // take that, with no mods.
  bool has_float8_cache;

  FT_INLINE DType key_dtype() const { return has_float8_cache ? DType::Float8 : dtype; }
  FT_INLINE DType out_dtype() const { return dtype == DType::Float8 ? DType::BFloat16 : dtype; }

  FT_INLINE int32_t group_size() const { return heads / kv_heads; }

  FT_INLINE bool is_wide() const { return greater(head_dim, value_dim) > kMaxHeadDim; }

  // A query's place in `lse`.
  FT_INLINE int64_t row_index(int64_t entry, int64_t head, int64_t query) const {
    return (entry * heads + head) * queries + query;
  }

  FT_INLINE Lse load_lse(int64_t row) const { return {lse[row], lse_residual[row]}; }
  FT_INLINE void store_lse(int64_t row, Lse value) const {
    lse[row] = value.rounded, lse_residual[row] = value.residual;
  }

  // Whether sequences are shorter than the tensors, or elsewhere than at their start.
  FT_INLINE bool is_ragged() const { return query_offsets || key_lengths || key_starts; }

  // Whether a score is more than a scaled product.
  FT_INLINE bool has_score_terms() const { return softcap != 0 || slopes || bias.data; }

  FT_INLINE bool is_plain_but_for_dropout() const {
    return !is_ragged() && !has_score_terms() && !query_segments && !sinks && !pages.table;
  }

  // Whether it has no option but the band.
  FT_INLINE bool is_plain() const { return is_plain_but_for_dropout() && !dropout.state; }

  // A sequence that fills the given rows of the tensors.
  FT_INLINE Sequence sequence_over(int32_t index, Span rows, Span columns) const {
    const int32_t length = rows.size(), key_length = columns.size();
    const int32_t diagonal = reach.top_left ? 0 : key_length - length;
    const Band band{length, key_length, greater(diagonal - reach.left, -length),
                    lesser(diagonal + reach.right, key_length)};
    return {index, query_offsets ? 0 : index, rows.begin, columns.begin, band, diagonal};
  }

  // Sequence `index`. With bad offsets two of them may overlap, but none leaves the tensors.
  FT_INLINE Sequence sequence(int32_t index) const {
    Span rows{0, queries}, columns{0, keys};
    if (query_offsets) {
      rows = rows.part(query_offsets[index], query_offsets[index + 1]);
      if (key_offsets) columns = columns.part(key_offsets[index], key_offsets[index + 1]);
    }
    columns =
        columns.part(key_starts ? key_starts[index] : 0, key_lengths ? key_lengths[index] : keys);
    return sequence_over(index, rows, columns);
  }

  // The last sequence whose `start` is at most `place`, or else the first.
  template <class Start>
  FT_INLINE Sequence last_sequence_by(int32_t place, Start start) const {
    int32_t found = 0;
    for (int32_t end = sequences; end - found > 1;) {
      const int32_t middle = found + (end - found) / 2;
      (start(sequence(middle)) <= place ? found : end) = middle;
    }
    return sequence(found);
  }
};

// Equal shares of the tiles of keys that a tile of queries visits.
struct KeyShares {
  static constexpr int kMost = 32, kBits = 31;

  int32_t count = 1;
  uint32_t reciprocal = 1u << kBits;  // Of the count, rounded up, so that no kernel divides.

  static FT_INLINE KeyShares of(int32_t count) { return {count, ceil_div(1u << kBits, count)}; }

  FT_INLINE Span share(Span steps, int32_t index) const {
    const auto start = [&](uint32_t of) {
      return int32_t(uint64_t(steps.size() * of) * reciprocal >> kBits);
    };
    return steps.part(start(index), start(index + 1));
  }
};

// Fills `out`, and `lse` unless that is null. A query that sees no key gets 0, and -infinity or its
// sink. A packed row that belongs to no sequence gets 0 and -infinity.
struct AttentionForward : AttentionProblem {
  KeyShares shares;  // Set only by gpu/attention/splits.h. Each has a batch of results of its own.

  FT_INLINE int32_t result_entry(const Sequence& sequence, int32_t share) const {
    return share * batch + sequence.entry;
  }
};

// Reads `out` and `lse`, and fills `dq`, `dk`, `dv` and `softmax_d`. Rows outside every sequence
// get gradients of 0, and so a `softmax_d` of 0 too. Sinks play no part: `lse` has them.
struct AttentionBackward : AttentionProblem {
  HeadTensor d_out, dq, dk, dv;
  const float* d_lse;  // Like `lse`, or null.
  float* softmax_d;    // Like `lse`: each row's sum of d_out * out, less its d_lse.
  // Optional, Float32, and zero to begin with. Each score's gradient is added to it: atomically and
  // in any order where it broadcasts, which it never does if `deterministic`.
  ScoreTensor d_bias;
  bool deterministic;
  // Set only by gpu/attention/splits.h. Key head h is then head h / key_repeats of `k` and `v`.
  int32_t key_repeats = 1;
};

// For tests: reads `lse`, and stores the probabilities before dropout, with the sign bit set where
// dropped, as the dense [sequences, heads, rows, columns]. What lies past a sequence's lengths is
// 0.
struct AttentionWeights : AttentionProblem {
  float* weights;
  int32_t rows, columns;
};

// Fills the mods' BlockTable from the mask mod. Of the problem it has only the sizes, offsets and
// lengths.
struct ClassifyBlocks : AttentionProblem {};

// Turns the keys that queries chose into a block table over pages of one key, for a cache of
// [batch * keys * sets]. Each row keeps those from its query's `firsts` up to its `ends`, in order,
// and is then filled with -1. An index past the keys is a Fault::Index.
struct ListKeys {
  int32_t batch, queries, sets, count, keys;
  const int32_t* indices;        // [batch, queries, sets, count], dense.
  const int32_t *firsts, *ends;  // [batch, queries]
  int32_t *table, *lengths;      // Like `indices`, and one for each of its rows.

  FT_INLINE int64_t rows() const { return int64_t(batch) * queries * sets; }

  FT_INLINE Span visible(int64_t row) const {
    return Span{0, keys}.part(firsts[row / sets], ends[row / sets]);
  }

  // Key i of the row is on page `first_page(row) + i * sets`.
  FT_INLINE int32_t first_page(int64_t row) const {
    return int32_t(row / sets / queries * keys * sets + row % sets);
  }
};

// Copies `fresh` [batch, count, heads, dims] into `cache`, from position lengths[b] of each
// sequence. Without pages the cache is [batch, capacity, heads, dims]. A row whose position is
// outside [0, capacity) is a Fault::Length; it and a row on a bad page are not written.
struct CacheAppend {
  DType dtype;
  HeadTensor fresh, cache;
  int32_t batch, count, heads, dims, capacity;
  const int32_t* lengths;
  Pages pages;
};

}  // namespace ft
