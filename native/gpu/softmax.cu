#include "gpu/exponentials.cuh"

namespace ft::gpu {
namespace {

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

}  // namespace

void run(const Context& context, const Softmax& kernel) {
  launch_over_rows(context, SoftmaxBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.out.data));
}

}  // namespace ft::gpu
