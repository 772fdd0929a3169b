// What attention's options mean, one element at a time. The tiled kernels must agree with this.
#pragma once

#include "common/attention.h"
#include "common/elementary.h"
#include "common/fault.h"

namespace ft {

// Masks are often written as a dtype's minimum, so below this a bias counts as -infinity.
inline constexpr float kMaskingBias = -1e38f;

FT_INLINE float bias_term(float stored, DType dtype) {
  if (dtype == DType::Bool) return stored != 0 ? 0.f : -kInfinity;
  return stored < kMaskingBias ? -kInfinity : stored;
}

// The score, in natural-log units, of a query and a key that lie within their sequence's lengths.
// `bias` is the `bias_term`, or 0.
//
// Each pass must round a score alike, or at 1e9 its weight would change by e^64. So the kernels
// fuse the product with ALiBi's slope, and no other.
FT_INLINE float score_of(const AttentionProblem& p, const Sequence& sequence, int32_t head,
                         int32_t query, int32_t key, float product, float bias) {
  if (!sequence.band.keys_of({query, query + 1}).contains(key) || bias == -kInfinity)
    return -kInfinity;
  if (p.query_segments &&
      p.query_segments[int64_t(sequence.entry) * p.queries + sequence.first_query + query] !=
          p.key_segments[int64_t(sequence.entry) * p.keys + sequence.first_key + key]) {
    return -kInfinity;
  }
  float score = product * p.scale;
  if (p.softcap != 0) score = p.softcap * elementary::tanh(score / p.softcap);
  if (p.slopes)
    score -= p.slopes[int64_t(sequence.index) * p.heads + head] *
             fabsf(float(key - query - sequence.diagonal));
  return score + bias;
}

// The dropout mask of one head of one sequence.
//
// A Philox call serves 16 scores: queries and keys {2i, 2i + 1, 2i + 8, 2i + 9} of a 16 x 16 block.
// A thread of a tensor-core kernel holds half of such a group whether its tile is transposed or
// not. A score's draw is one of the four words, rotated so that a byte of its own comes first: the
// rate is exact, and two scores' fates are linked only where that byte ties with the threshold's.
class DropoutMask {
 public:
  DropoutMask() = default;

  FT_INLINE DropoutMask(const AttentionDropout& dropout, int32_t sequence, int32_t head)
      : threshold_(dropout.threshold) {
    const uint64_t stream = uint64_t(uint32_t(dropout.first_sequence) + sequence) << 32 |
                            (uint32_t(dropout.first_head) + head);
    const RandomWords key = philox(*dropout.state, stream);
    state_ = {{key.word[0], key.word[1]}, {0, 0}};
  }

  static FT_INLINE uint32_t group_of(int32_t position) {
    return uint32_t(position) / 16 * 4 + uint32_t(position) / 2 % 4;
  }

  FT_INLINE RandomWords draw(uint32_t query_group, uint32_t key_group) const {
    return philox(state_, uint64_t(query_group) << 32 | key_group);
  }

  // `word` is word[query % 2 * 2 + key % 2] of the draw, and `byte` is query / 8 % 2 * 2 + key / 8
  // % 2.
  FT_INLINE bool keeps(uint32_t word, int byte) const {
    return (byte == 0 ? word : word << 8 * byte | word >> (32 - 8 * byte)) >= threshold_;
  }

  FT_INLINE bool keeps_score(int32_t query, int32_t key) const {
    return keeps(draw(group_of(query), group_of(key)).word[query % 2 * 2 + key % 2],
                 query / 8 % 2 * 2 + key / 8 % 2);
  }

  FT_INLINE const RandomState& state() const { return state_; }

 private:
  RandomState state_;
  uint32_t threshold_;
};

// What is wrong with sequence `index`'s offsets or lengths, if anything. Pages are checked as they
// are used, since a table's unused entries may hold anything.
FT_INLINE Fault sequence_fault(const AttentionProblem& p, int32_t index) {
  const int32_t* const offsets[] = {p.query_offsets, p.key_offsets};
  const int32_t totals[] = {p.queries, p.keys};
  for (int side = 0; side < 2; ++side) {
    if (!offsets[side]) continue;
    const int32_t begin = offsets[side][index], end = offsets[side][index + 1];
    if (begin < 0 || end < begin || end > totals[side])
      return {Fault::Offset, begin < 0 ? begin : end, totals[side]};
  }
  const int32_t room = p.key_offsets ? p.key_offsets[index + 1] - p.key_offsets[index] : p.keys;
  const int32_t length = p.key_lengths ? p.key_lengths[index] : room;
  if (length < 0 || length > room) return {Fault::Length, length, room};
  if (p.key_starts && (p.key_starts[index] < 0 || p.key_starts[index] > length))
    return {Fault::Start, p.key_starts[index], length};
  return {};
}

}  // namespace ft
