// How many blocks share each sequence's keys. Lengths play no part here, so that the host reads
// nothing and a captured graph serves them all.
#pragma once

#include "common/attention.h"

namespace ft::portable::decoding {

// A multiprocessor's share of the memory's bandwidth.
inline constexpr double kBytesInMicrosecond = 34e3;

// The most keys that one sequence's queries can see.
inline int64_t most_visible(const AttentionProblem& p) {
  return lesser<int64_t>(p.keys, int64_t(p.reach.left) + p.reach.right + p.queries);
}

// Of one key head's key and value.
inline double key_bytes(const AttentionProblem& p) {
  return double(p.head_dim + p.value_dim) * size_of(p.key_dtype());
}

// Of all that the batch can see.
inline double cache_bytes(const AttentionProblem& p) {
  return key_bytes(p) * p.kv_heads * p.sequences * most_visible(p);
}

// Whether a few percent of the memory's bandwidth matter more than a merge does.
inline bool is_long_read(const AttentionProblem& p, int multiprocessors) {
  constexpr double kMicroseconds = 80;
  return cache_bytes(p) > kMicroseconds * kBytesInMicrosecond * multiprocessors;
}

// Counts of blocks on one multiprocessor.
struct Residency {
  int busy;  // So many keep its share of the memory busy.
  int most;  // So many fit.
};

struct Waves {
  int32_t splits;
  int resident;  // From `busy` to `most`. Fewer than fit may leave a fuller last wave.
};

// In keys. A kernel whose blocks take longer to start and end asks for some `length` times these.
inline constexpr int64_t kShortSplit = 64, kMiddleSplit = 320, kLongSplit = 1024, kMostSplits = 256;

// Where lengths may differ, a single wave would end with the longest sequence working alone.
// `blocks` is the count without splits.
inline int32_t splits_for_uneven(const AttentionProblem& p, int64_t blocks, int multiprocessors,
                                 int length = 1) {
  constexpr int64_t kBlocksOfEach = 6;
  if (!p.is_ragged() || p.sequences < 2) return 1;
  const int64_t long_splits = lesser(most_visible(p) / length / kLongSplit, kMostSplits);
  return int32_t(
      greater<int64_t>(lesser(kBlocksOfEach * multiprocessors / blocks, long_splits), 1));
}

// How many neighbouring key heads a block of shares.cuh is to take, as a power of two. Each needs a
// warp, and their rows must fit one tile. More heads leave a block fewer sequences to start and
// end, until it has only one. They also leave fewer cache lines that another block reads too.
inline int count_head_bits(const AttentionProblem& p, int warps, int multiprocessors,
                           Residency residency) {
  constexpr int kRows = 16, kLineBytes = 128;
  const int64_t wave = 7 * residency.busy * multiprocessors / 8;
  const int64_t row_bytes = p.head_dim * size_of(p.key_dtype());
  int bits = 0;
  for (int heads = 2; heads <= warps && p.kv_heads % heads == 0; heads *= 2, ++bits) {
    const bool fits = int64_t(p.queries) * p.group_size() * heads <= kRows &&
                      most_visible(p) * heads <= kMaxSequence;
    const bool fills_wave = int64_t(p.sequences) * p.kv_heads / heads >= wave;
    const bool shares_lines = (row_bytes << bits) % kLineBytes != 0;
    if (!fits || !(fills_wave || (shares_lines && is_long_read(p, multiprocessors)))) break;
  }
  return bits;
}

// How many shares shares.cuh is to cut a batch into, with `across` blocks for each. It gives 0 for
// sequences so few that each needs many splits, or so many that they even out.
inline int32_t count_shares(const AttentionProblem& p, int32_t across, int multiprocessors,
                            Residency residency) {
  constexpr int64_t kMostToSequence = 8, kMostSequences = 512, kMostToShare = 8;
  const int64_t busy = int64_t(residency.busy) * multiprocessors / across;
  if (p.sequences < 2 || p.sequences > lesser(kMostSequences, kMostToShare * busy) ||
      busy > kMostToSequence * p.sequences)
    return 0;
  // Sequences of one length are cut least by a multiple of their count, or a factor of it.
  const int64_t most = int64_t(residency.most) * multiprocessors / across;
  const auto is_aligned = [&](int64_t n) { return n % p.sequences == 0 || p.sequences % n == 0; };
  for (int64_t count = busy; 8 * count >= 7 * busy; --count) {
    if (is_aligned(count)) return int32_t(count);
  }
  // On a short read, a merge costs more than somewhat too few or too many blocks do.
  if (!is_long_read(p, multiprocessors) && 2 * busy <= 3 * p.sequences && p.sequences <= most)
    return p.sequences;
  const bool is_busy = 8 * busy * across >= 7 * residency.busy * multiprocessors;
  return int32_t(is_busy ? busy : lesser(busy + 1, most));
}

// The best of the plans with `least` splits or more. The time goes in reading the cache, where a
// wave that is not busy takes as long as one that just is, and in starting each wave and merging
// the splits.
inline Waves plan_waves(const AttentionProblem& p, int64_t blocks, int multiprocessors,
                        Residency residency, int32_t least, int length = 1) {
  constexpr double kWaveMicroseconds = 2;
  constexpr double kMergeMicroseconds = 1.5, kPartMicroseconds = 0.01, kNarrowKeyBytes = 512;
  const int64_t busy = int64_t(residency.busy) * multiprocessors;
  const int64_t nearly_busy = busy * 31 / 32;  // As good, and often a rounder count.
  const int64_t visible = most_visible(p), units = visible / length;

  // Short splits pay only where they wake idle multiprocessors, or fill a last wave.
  const int64_t shortest_split = key_bytes(p) > kNarrowKeyBytes ? kShortSplit : 2 * kShortSplit;
  const int64_t useful =
      greater(lesser(busy / blocks, units / shortest_split), units / kMiddleSplit);
  const int64_t most = greater<int64_t>(lesser(useful, kMostSplits), least);

  const double whole = visible * key_bytes(p) / (kBytesInMicrosecond * multiprocessors);
  Waves best{least, residency.most};
  double shortest = kInfinity;
  for (int64_t splits = least; splits <= most; ++splits) {
    for (int resident = residency.most; resident >= residency.busy; --resident) {
      const int64_t count = blocks * splits, wave = int64_t(resident) * multiprocessors;
      const int64_t waves = ceil_div(count, wave), before = (waves - 1) * wave;
      const double time = whole / splits * (before + greater(count - before, nearly_busy)) +
                          waves * length * kWaveMicroseconds + (splits > 1) * kMergeMicroseconds +
                          splits * kPartMicroseconds;
      if (time < shortest) best = {int32_t(splits), resident}, shortest = time;
    }
  }
  return best;
}

}  // namespace ft::portable::decoding
