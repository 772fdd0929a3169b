// Cross-entropy, which is the logarithm of softmax at one column.
#include "gpu/exponentials.cuh"

namespace ft::gpu {
namespace {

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
    team.each_pack(kernel.x, [&](const auto& stored, int64_t column, int64_t index) {
      using Stored = typename values::Form<std::decay_t<decltype(stored)>>::Element;
      auto pack = values::converted<float>(values::widened(stored));
      const int lane = int(greater<int64_t>(target - column, -1));  // Of the target, if it is here.
#pragma unroll
      for (int i = 0; i < Team::kWidth; ++i) {
        const float weight = __expf((pack[i] - lse) - residual);
        pack[i] = counts ? grad * (i == lane ? weight - 1.f : weight) : 0.f;
      }
      Stored* const to = static_cast<Stored*>(kernel.dx.data) + index;
      if constexpr (Team::kWidth == 1) {
        *to = convert<Stored>(pack[0]);
      } else {
        store_words(to, bit_cast<Pack<uint32_t, sizeof(stored) / 4>>(
                            values::narrowed<Stored, kWide>(pack)));
      }
    });
  }
};

}  // namespace

void run(const Context& context, const CrossEntropy& kernel) {
  launch_over_rows(context, CrossEntropyBody{kernel}, is_wide(kernel.columns, kernel.x.data),
                   context.fault);
}

void run(const Context& context, const CrossEntropyBackward& kernel) {
  launch_over_rows(context, CrossEntropyBackwardBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.dx.data));
}

}  // namespace ft::gpu
