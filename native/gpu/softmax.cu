// Softmax, and cross-entropy, which is its logarithm at one column.
#include "gpu/rows.cuh"

namespace ft::gpu {
namespace {

struct Exponentials {
  float peak, sum;  // The sum of exp(x - peak).
};

// In one pass, since a batch of rows as long as a vocabulary does not stay in cache. The quick
// exponential's error grows with its argument's size, where the terms have ceased to count.
template <class Team>
FT_DEVICE Exponentials sum_exponentials(const Team& team, const Array& x) {
  const auto finite = [](float peak) { return peak == -kInfinity ? 0.f : peak; };
  float peak = -kInfinity, sum = 0.f;
  team.each([&](int64_t, int64_t index) {
    const auto pack = load<Team::kWidth>(x, index);
    const float earlier = peak;
    for (const float value : pack.values) peak = fmaxf(peak, value);
    sum *= __expf(earlier - finite(peak));
    for (const float value : pack.values) sum += __expf(value - finite(peak));
  });
  const float highest =
      across_team<Team::kTeam>(peak, [](float a, float b) { return fmaxf(a, b); });
  return {highest, team.sum(sum * __expf(peak - finite(highest)))};
}

struct SoftmaxBody {
  Softmax kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team) const {
    const Exponentials row = sum_exponentials(team, kernel.x);
    const float log_sum = logf(row.sum), normaliser = 1.f / row.sum;
    team.each([&](int64_t, int64_t index) {
      auto pack = load<Team::kWidth>(kernel.x, index);
      for (float& value : pack.values)
        value = kernel.log ? value - row.peak - log_sum : expf(value - row.peak) * normaliser;
      store(kernel.out, index, pack);
    });
  }
};

struct CrossEntropyBody {
  CrossEntropy kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team, Fault* fault) const {
    const Exponentials row = sum_exponentials(team, kernel.x);
    if (!team.leads()) return;
    const int32_t target = kernel.targets[team.row];
    const bool counts = target != kernel.ignore_index,
               in_range = target >= 0 && target < kernel.columns;
    if (counts && !in_range) report(fault, {Fault::Target, target, kernel.columns});
    const float log_sum = logf(row.sum), lse = row.peak + log_sum;
    kernel.lse[team.row] = lse;
    kernel.residuals[team.row] = (row.peak - lse) + log_sum;
    kernel.losses[team.row] =
        counts && in_range
            ? row.peak - load(kernel.x, team.row * kernel.columns + target)[0] + log_sum
            : 0.f;
  }
};

struct CrossEntropyBackwardBody {
  CrossEntropyBackward kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team) const {
    const int32_t target = kernel.targets[team.row];
    const bool counts = target != kernel.ignore_index;
    const float lse = kernel.lse[team.row], residual = kernel.residuals[team.row];
    const float grad = kernel.d_losses[team.row];
    team.each([&](int64_t column, int64_t index) {
      auto pack = load<Team::kWidth>(kernel.x, index);
      const int lane = int(greater<int64_t>(target - column, -1));  // Of the target, if it is here.
#pragma unroll
      for (int i = 0; i < Team::kWidth; ++i) {
        const float weight = __expf((pack[i] - lse) - residual);
        pack[i] = counts ? grad * (i == lane ? weight - 1.f : weight) : 0.f;
      }
      store(kernel.dx, index, pack);
    });
  }
};

}  // namespace

void run(const Context& context, const Softmax& kernel) {
  launch_over_rows(context, SoftmaxBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.out.data));
}

void run(const Context& context, const CrossEntropy& kernel) {
  launch_over_rows(context, CrossEntropyBody{kernel}, is_wide(kernel.columns, kernel.x.data),
                   context.fault);
}

void run(const Context& context, const CrossEntropyBackward& kernel) {
  launch_over_rows(context, CrossEntropyBackwardBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.dx.data));
}

}  // namespace ft::gpu
