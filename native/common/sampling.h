// Drawing a class from a row of logits, with no sort.
//
// Each cut, and the draw itself, asks the same question: going up through some key, where do the
// classes' amounts first add up to a target? A histogram of each of the key's two digits answers
// it. The amounts are whole numbers, so the order in which they are added cannot matter.
#pragma once

#include "common/elementary.h"
#include "common/kernels.h"

namespace ft::sampling {

inline constexpr int kDigitBits = 12, kBins = 1 << kDigitBits;
inline constexpr uint32_t kLastKey = kBins * kBins - 1;
static_assert(Sample::kMostClasses <= kLastKey + 1, "a class is its own key");

// The likeliest class's weight. A whole row's sum stays below 2^64.
inline constexpr float kWholeWeight = 0x1p39f;

struct Best {
  float logit;  // NaN wins, and then the largest.
  int32_t index;

  FT_INLINE Best with(Best other) const {
    const bool wins = other.logit > logit || other.logit != other.logit ||
                      (other.logit == logit && other.index < index);
    return wins ? other : *this;
  }
};

struct Entry {
  uint32_t key;
  uint64_t amount;
};

// The bin in which a running sum reaches its target, and how much of the target is left for it.
struct Crossing {
  uint32_t bin;
  uint64_t left;
};

// A `Team` goes over one row. It has:
// - `each(visit)`, which calls visit(class, logit), for each class in just one of its threads;
// - `best(own)`, which gives the best of its threads' bests;
// - `add(bin, amount)`, and `cross(target_of)`, which calls target_of(the bins' total), gives the
//   Crossing of that, and leaves the bins at 0. Past the total, it gives the last bin.
template <class Team, class EntryOf, class TargetOf>
FT_INLINE uint32_t key_reaching(Team& team, EntryOf entry_of, TargetOf target_of) {
  team.each([&](int32_t index, float logit) {
    const Entry entry = entry_of(index, logit, [](uint32_t) { return true; });
    if (entry.amount > 0) team.add(entry.key / kBins, entry.amount);
  });
  const Crossing high = team.cross(target_of);
  team.each([&](int32_t index, float logit) {
    const Entry entry =
        entry_of(index, logit, [&](uint32_t key) { return key / kBins == high.bin; });
    if (entry.amount > 0) team.add(entry.key % kBins, entry.amount);
  });
  return high.bin * kBins + team.cross([&](uint64_t) { return high.left; }).bin;
}

template <class Team>
FT_INLINE int32_t draw(Team& team, const Sample::Settings& settings) {
  Best best{-kInfinity, INT32_MAX};
  team.each([&](int32_t index, float logit) { best = best.with({logit, index}); });
  best = team.best(best);
  if (!(best.logit > -kInfinity)) return -1;
  if (!(settings.temperature > 0)) return best.index;
  if (best.logit == kInfinity) return -1;

  // A class's rank is its gap to the best, over a span past which it has no weight worth keeping.
  const float coldness = 1.f / greater(settings.temperature, 1e-30f);
  const float steps = float(kLastKey) * greater(coldness / 32, 1.f / 256);
  const auto rank_of = [&](float logit) {
    return uint32_t(lesser((best.logit - logit) * steps, float(kLastKey)));
  };
  const auto weight_of = [&](float logit, float least) {
    const float share = elementary::exp((logit - best.logit) * coldness);
    return share >= least ? uint64_t(int64_t(share * kWholeWeight)) : 0;
  };

  uint32_t last = kLastKey;
  if (settings.top_k >= 1) {
    last = key_reaching(
        team,
        [&](int32_t, float logit, auto counts) {
          const uint32_t rank = rank_of(logit);
          return Entry{rank, rank < kLastKey && counts(rank)};
        },
        [&](uint64_t) { return uint64_t(lesser(settings.top_k, 0x1p31f)); });
  }
  if (settings.top_p < 1) {
    last = key_reaching(
        team,
        [&](int32_t, float logit, auto counts) {
          const uint32_t rank = rank_of(logit);
          return Entry{rank, rank <= last && counts(rank) ? weight_of(logit, 0) : 0};
        },
        [&](uint64_t total) {
          return greater<uint64_t>(uint64_t(double(total) * greater(settings.top_p, 0.f)), 1);
        });
  }

  // With its digits swapped, neighbouring threads add to different bins.
  const auto swapped = [](uint32_t key) { return key % kBins * kBins + key / kBins; };
  const float least = settings.min_p > 0 ? lesser(settings.min_p, 1.f) : 0.f;
  return swapped(key_reaching(
      team,
      [&](int32_t index, float logit, auto counts) {
        const uint32_t key = swapped(index);
        return Entry{key, counts(key) && rank_of(logit) <= last ? weight_of(logit, least) : 0};
      },
      [&](uint64_t total) {
        const double place = settings.uniform > 0 ? lesser(settings.uniform, 1.f) : 0.f;
        return lesser(uint64_t(double(total) * place) + 1, total);
      }));
}

}  // namespace ft::sampling
