// Layer norm and RMS norm, which is layer norm about a mean of 0.
#include "gpu/rows.cuh"

namespace ft::gpu {
namespace {

struct NormBody {
  Norm kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team) const {
    constexpr int kWidth = Team::kWidth;
    float mean = 0.f;
    if (kernel.mean) {
      team.each_value(kernel.x, [&](float value) { mean += value; });
      mean = team.sum(mean) / kernel.columns;
    }
    const float squares = Squares::over(
        [&](auto visit) { team.each_value(kernel.x, [&](float value) { visit(value - mean); }); });
    const float rstd = Squares::inverse_root_mean(team_squares<Team::kTeam>(squares),
                                                  kernel.columns, kernel.epsilon);
    if (team.leads()) {
      kernel.rstd[team.row] = rstd;
      if (kernel.mean) kernel.mean[team.row] = mean;
    }
    team.each([&](int64_t column, int64_t index) {
      auto pack = load<kWidth>(kernel.x, index);
      const auto weight = load_or<kWidth>(kernel.weight, column, 1.f),
                 bias = load_or<kWidth>(kernel.bias, column, 0.f);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pack[i] = (pack[i] - mean) * rstd * weight[i] + bias[i];
      store(kernel.out, index, pack);
    });
  }
};

// With y the normalised row and g = d_out * weight: dx = rstd (g - mean(g) - y mean(g y)).
struct NormBackwardBody {
  NormBackward kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team) const {
    constexpr int kWidth = Team::kWidth;
    const float mean = kernel.mean ? kernel.mean[team.row] : 0.f, rstd = kernel.rstd[team.row];
    const auto map = [&](int64_t column, int64_t index, auto function) {
      auto pack = load<kWidth>(kernel.x, index);
      const auto grad = load<kWidth>(kernel.d_out, index),
                 weight = load_or<kWidth>(kernel.weight, column, 1.f);
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        pack[i] = function((pack[i] - mean) * rstd, grad[i] * weight[i]);
      return pack;
    };
    float along_one = 0.f, along_y = 0.f;
    team.each([&](int64_t column, int64_t index) {
      map(column, index, [&](float y, float g) { return along_one += g, along_y += g * y; });
    });
    along_one = kernel.mean ? team.sum(along_one) / kernel.columns : 0.f;
    along_y = team.sum(along_y) / kernel.columns;
    team.each([&](int64_t column, int64_t index) {
      store(kernel.dx, index, map(column, index, [&](float y, float g) {
              return rstd * (g - along_one - y * along_y);
            }));
    });
  }
};

// Each thread sums its columns over every `bands`-th row, into [2, bands, columns]: weight, then
// bias.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    sum_parameter_grads(const NormBackward kernel, int64_t bands, float* sums) {
  const int64_t slot = thread_index() * kWidth;
  if (slot >= bands * kernel.columns) return;
  const int64_t column = slot % kernel.columns;
  Pack<float, kWidth> d_weight{}, d_bias{};
  for (int64_t row = slot / kernel.columns; row < kernel.rows; row += bands) {
    const float mean = kernel.mean ? kernel.mean[row] : 0.f, rstd = kernel.rstd[row];
    const auto x = load<kWidth>(kernel.x, row * kernel.columns + column),
               grad = load<kWidth>(kernel.d_out, row * kernel.columns + column);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      d_weight[i] += grad[i] * (x[i] - mean) * rstd;
      d_bias[i] += grad[i];
    }
  }
  store({sums, DType::Float32}, slot, d_weight);
  store({sums, DType::Float32}, bands * kernel.columns + slot, d_bias);
}

}  // namespace

void run(const Context& context, const Norm& kernel) {
  launch_over_rows(context, NormBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.out.data, kernel.weight.data,
                           kernel.bias.data));
}

void run(const Context& context, const NormBackward& kernel) {
  const int64_t columns = kernel.columns;
  const bool wide =
      is_wide(columns, kernel.x.data, kernel.d_out.data, kernel.weight.data, kernel.dx.data);
  launch_over_rows(context, NormBackwardBody{kernel}, wide);
  if (columns == 0 || (!kernel.d_weight.data && !kernel.d_bias.data)) return;

  const int64_t bands = std::clamp<int64_t>(
      kernel.rows / 8, 1, ceil_div<int64_t>(4096 * context.multiprocessors, columns));
  float* sums = context.scratch.take<float>(2 * bands * columns);
  with_width(wide, [&](auto width) {
    launch(context, sum_parameter_grads<decltype(width)::value>,
           thread_for_each(bands * columns / width), kernel, bands, sums);
  });
  for (const Array& grad : {kernel.d_weight, kernel.d_bias}) {
    if (grad.data)
      run(context, Reduce{{{{sums, DType::Float32}, {0, columns, 1}}, 1, bands, columns},
                          ReduceKind::Sum,
                          grad,
                          1.f});
    sums += bands * columns;
  }
}

}  // namespace ft::gpu
