// How many blocks share each sequence's keys. Lengths play no part, so that the host reads nothing
// and a captured graph serves them all.
#pragma once

#include "common/attention.h"

namespace ft::portable::decoding {

// The most keys that one sequence's queries can see.
inline int64_t most_visible(const AttentionProblem& p) {
  return lesser<int64_t>(p.keys, int64_t(p.reach.left) + p.reach.right + p.queries);
}

// Of one key head's key and value.
inline double key_bytes(const AttentionProblem& p) {
  return double(p.head_dim + p.value_dim) * size_of(p.key_dtype());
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

// `blocks` is the count without splits. The time goes in reading the cache, where a wave that is
// not busy takes as long as one that just is, and in starting each wave and merging the splits.
inline Waves plan_waves(const AttentionProblem& p, int64_t blocks, int multiprocessors,
                        Residency residency) {
  constexpr int64_t kShortSplit = 64, kMiddleSplit = 320, kLongSplit = 1024;
  constexpr int64_t kMostSplits = 256, kRaggedWaves = 3;
  constexpr double kBytesInMicrosecond = 34e3, kWaveMicroseconds = 2;
  constexpr double kMergeMicroseconds = 1.5, kPartMicroseconds = 0.01;
  const int64_t busy = int64_t(residency.busy) * multiprocessors;
  const int64_t visible = most_visible(p), long_splits = visible / kLongSplit;

  // Short splits pay only where they wake idle multiprocessors, or fill a last wave.
  const int64_t useful =
      greater(lesser(busy / blocks, visible / kShortSplit), visible / kMiddleSplit);
  const int64_t most = lesser(useful, kMostSplits);
  // Where lengths may differ, a single wave would end with the longest sequence working alone.
  const bool is_uneven = p.is_ragged() && p.sequences > 1;
  const int64_t for_uneven = lesser(kRaggedWaves * 2 * multiprocessors / blocks, long_splits);
  const int64_t least = is_uneven ? greater<int64_t>(lesser(for_uneven, most), 1) : 1;

  const double whole = visible * key_bytes(p) / (kBytesInMicrosecond * multiprocessors);
  Waves best{int32_t(least), residency.most};
  double shortest = kInfinity;
  for (int64_t splits = least; splits <= greater(most, least); ++splits) {
    for (int resident = residency.most; resident >= residency.busy; --resident) {
      const int64_t count = blocks * splits, wave = int64_t(resident) * multiprocessors;
      const int64_t waves = ceil_div(count, wave), before = (waves - 1) * wave;
      const double time = whole / splits * (before + greater(count - before, busy)) +
                          waves * kWaveMicroseconds + (splits > 1) * kMergeMicroseconds +
                          splits * kPartMicroseconds;
      if (time < shortest) best = {int32_t(splits), resident}, shortest = time;
    }
  }
  return best;
}

}  // namespace ft::portable::decoding
