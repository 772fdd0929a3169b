#pragma once

#include "gpu/rows.cuh"

namespace ft::gpu {

struct Exponentials {
  float peak, sum;  // The sum of exp(x - peak).
};

// In one pass, since a batch of rows as long as a vocabulary does not stay in cache. The quick
// exponential's error grows with its argument's size, where the terms have ceased to count.
template <class Team>
FT_DEVICE Exponentials sum_exponentials(const Team& team, const Array& x) {
  const auto finite = [](float peak) { return peak == -kInfinity ? 0.f : peak; };
  float peak = -kInfinity, sum = 0.f;
  team.each_pack(x, [&](const auto& stored, int64_t, int64_t) {
    const auto pack = values::converted<float>(values::widened(stored));
    const float earlier = peak;
    for (const float value : pack.values) peak = fmaxf(peak, value);
    sum *= elementary::quick_exp(earlier - finite(peak));
    for (const float value : pack.values) sum += elementary::quick_exp(value - finite(peak));
  });
  const float highest =
      across_team<Team::kTeam>(peak, [](float a, float b) { return fmaxf(a, b); });
  return {highest, team.sum(sum * __expf(peak - finite(highest)))};
}

}  // namespace ft::gpu
