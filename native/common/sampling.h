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

// The bin in which a running sum reaches its target, and how much of the target is left for it.
struct Crossing {
  uint32_t bin;
  uint64_t left;
};

// A `Team` goes over one row. It has:
// - `each(floor, visit)`, which calls visit(class, logit) for each logit that is not below `floor`,
//   in just one of its threads, and there in rising order;
// - `each_from(first, step, visit)`, likewise for the classes first, first + step and so on;
// - `best(own)`, which gives the best of its threads' bests;
// - `add(bin, amount)`, and `cross(target_of)`, which calls target_of(the bins' total), gives the
//   Crossing of that, and leaves the bins at 0. Past the total, it gives the last bin.
template <class Team>
class Row {
 public:
  FT_INLINE Row(Team& team, float best, float temperature)
      : team_(team),
        best_(best),
        coldness_(1.f / greater(temperature, 1e-30f)),
        steps_(float(kLastKey) * greater(coldness_ / 32, 1.f / 256)) {}

  FT_INLINE void keep_count(float count) {
    keep_reaching([](float, uint32_t rank) { return rank < kLastKey; },
                  [&](uint64_t) { return uint64_t(lesser(count, 0x1p31f)); });
  }

  FT_INLINE void keep_share(float share) {
    keep_reaching([&](float logit, uint32_t) { return weight_of(logit, 0.f); },
                  [&](uint64_t total) { return greater<uint64_t>(part_of(total, share), 1); });
  }

  // The key is the class with its digits swapped, so that neighbouring threads add to other bins.
  FT_INLINE int32_t draw(float least_share, float uniform) const {
    const auto add = [&](uint32_t bin, float logit) {
      if (rank_of(logit) <= last_) team_.add(bin, weight_of(logit, least_share));
    };
    team_.each(floor_of(last_), [&](uint32_t index, float logit) { add(index % kBins, logit); });
    const Crossing low =
        team_.cross([&](uint64_t total) { return lesser(part_of(total, uniform) + 1, total); });
    team_.each_from(low.bin, kBins,
                    [&](uint32_t index, float logit) { add(index / kBins, logit); });
    return team_.cross([&](uint64_t) { return low.left; }).bin * kBins + low.bin;
  }

 private:
  // The gap to the best logit, over a span past which a class has no weight worth keeping.
  FT_INLINE uint32_t rank_of(float logit) const {
    return uint32_t(int32_t(lesser((best_ - logit) * steps_, float(kLastKey))));
  }

  // No lower logit has this rank or a better one.
  FT_INLINE float floor_of(uint32_t rank) const {
    return rank < kLastKey ? best_ - float(rank + 2) * 1.0001f / steps_ : -kInfinity;
  }

  FT_INLINE uint64_t weight_of(float logit, float least_share) const {
    const float share = elementary::exp((logit - best_) * coldness_);
    return share >= least_share ? uint64_t(int64_t(share * kWholeWeight)) : 0;
  }

  static FT_INLINE uint64_t part_of(uint64_t total, float share) {
    return share > 0 ? uint64_t(double(total) * lesser(share, 1.f)) : 0;
  }

  // Keeps the fewest of the best ranks whose amounts reach the target.
  template <class AmountOf, class TargetOf>
  FT_INLINE void keep_reaching(AmountOf amount_of, TargetOf target_of) {
    team_.each(floor_of(last_), [&](uint32_t, float logit) {
      const uint32_t rank = rank_of(logit);
      if (rank <= last_) team_.add(rank / kBins, amount_of(logit, rank));
    });
    const Crossing high = team_.cross(target_of);
    last_ = lesser(last_, high.bin * kBins + kBins - 1);
    team_.each(floor_of(last_), [&](uint32_t, float logit) {
      const uint32_t rank = rank_of(logit);
      if (rank <= last_ && rank / kBins == high.bin)
        team_.add(rank % kBins, amount_of(logit, rank));
    });
    last_ = high.bin * kBins + team_.cross([&](uint64_t) { return high.left; }).bin;
  }

  Team& team_;
  const float best_, coldness_, steps_;
  uint32_t last_ = kLastKey;  // The worst rank that is kept.
};

template <class Team>
FT_INLINE int32_t draw(Team& team, const Sample::Settings& settings) {
  Best best{-kInfinity, INT32_MAX};
  team.each(-kInfinity, [&](int32_t index, float logit) {
    if (logit > best.logit || logit != logit) best = {logit, index};
  });
  best = team.best(best);
  if (!(best.logit > -kInfinity)) return -1;
  if (!(settings.temperature > 0)) return best.index;
  if (best.logit == kInfinity) return -1;

  Row<Team> row(team, best.logit, settings.temperature);
  if (settings.top_k >= 1) row.keep_count(settings.top_k);
  if (settings.top_p < 1) row.keep_share(settings.top_p);
  return row.draw(settings.min_p > 0 ? lesser(settings.min_p, 1.f) : 0.f, settings.uniform);
}

}  // namespace ft::sampling
