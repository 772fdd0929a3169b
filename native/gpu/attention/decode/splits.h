// How many blocks share each sequence's keys. Lengths play no part, so that the host reads nothing
// and a captured graph serves them all.
#pragma once

#include "common/attention.h"

namespace ft::portable::decoding {

// The most keys that one sequence's queries can see.
inline int64_t most_visible(const AttentionProblem& p) {
  return lesser<int64_t>(p.keys, int64_t(p.reach.left) + p.reach.right + p.queries);
}

// The fewest splits that make nearly whole waves of blocks, or failing that the fullest waves.
// `blocks` is the count without splits, of which a multiprocessor holds `resident`. Two of them are
// enough to keep its share of the memory busy.
inline int32_t count_splits(const AttentionProblem& p, int64_t blocks, int multiprocessors,
                            int resident) {
  constexpr int64_t kShortSplit = 64, kMiddleSplit = 320, kLongSplit = 1024;
  constexpr int64_t kMostSplits = 256, kRaggedWaves = 3;
  constexpr double kFullEnough = 0.95;
  const int64_t busy = 2 * multiprocessors, wave = greater(resident, 2) * multiprocessors;
  const int64_t visible = most_visible(p), long_splits = visible / kLongSplit;

  // Short splits pay only where they wake idle multiprocessors, or fill a last wave.
  const int64_t useful = blocks > wave
                             ? visible / kMiddleSplit
                             : greater(lesser(busy / blocks, visible / kShortSplit), long_splits);
  const int64_t most = lesser(useful, kMostSplits);
  // Where lengths may differ, a single wave would end with the longest sequence working alone.
  const bool is_uneven = p.is_ragged() && p.sequences > 1;
  const int64_t least =
      is_uneven ? lesser(kRaggedWaves * busy / blocks, lesser(long_splits, most)) : 1;

  int64_t best = 1;
  double fullest = 0;
  for (int64_t splits = greater<int64_t>(least, 1); splits <= most && fullest < kFullEnough;
       ++splits) {
    const int64_t count = blocks * splits;
    const double fullness = double(count) / double(round_up(count, count <= busy ? busy : wave));
    if (fullness <= fullest) continue;
    best = splits;
    fullest = fullness;
  }
  return int32_t(best);
}

}  // namespace ft::portable::decoding
