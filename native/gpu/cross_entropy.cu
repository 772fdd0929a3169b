// Cross-entropy, which is the logarithm of softmax at one column.
#include "gpu/exponentials.cuh"

namespace ft::gpu {
namespace cross_entropy {

struct LogSum {
  float lse, residual;
};

// Gives the row's log-sum-exp to each thread. The target's logit is loaded before the team meets,
// after which the gradient may take its place.
template <class Team>
FT_DEVICE LogSum store_loss(const CrossEntropy& kernel, const Team& team, Fault* fault) {
  const int32_t target = kernel.targets[team.row];
  const bool counts = target != kernel.ignore_index,
             in_range = target >= 0 && target < kernel.columns;
  const bool has_loss = team.leads() && counts && in_range;
  const float logit = has_loss ? load(kernel.x, team.row * kernel.columns + target)[0] : 0.f;
  const Exponentials row = sum_exponentials(team, kernel.x);
  const float log_sum = logf(row.sum), lse = row.peak + log_sum;
  const LogSum result{lse, (row.peak - lse) + log_sum};
  if (!team.leads()) return result;
  if (counts && !in_range) report(fault, {Fault::Target, target, kernel.columns});
  kernel.lse[team.row] = lse;
  kernel.residuals[team.row] = result.residual;
  kernel.losses[team.row] = has_loss ? row.peak - logit + log_sum : 0.f;
  return result;
}

// Stores the gradient of each pack that it is called with.
class RowGradient {
 public:
  LogSum total;

  FT_DEVICE RowGradient(const CrossEntropyBackward& kernel, int64_t row)
      : dx_(kernel.dx.data),
        target_(kernel.targets[row]),
        counts_(target_ != kernel.ignore_index),
        grad_(kernel.d_losses[row]) {}

  template <class Stored, int kWidth>
  FT_DEVICE void operator()(const Pack<Stored, kWidth>& stored, int64_t column,
                            int64_t index) const {
    auto pack = values::converted<float>(values::widened(stored));
    for (float& value : pack.values)
      value = elementary::quick_exp((value - total.lse) - total.residual);
    if (const int64_t lane = target_ - column; uint64_t(lane) < kWidth) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) pack[i] -= i == int(lane) ? 1.f : 0.f;
    }
    for (float& value : pack.values) value = counts_ ? value * grad_ : 0.f;
    store_as(static_cast<Stored*>(dx_) + index, pack);
  }

 private:
  void* const dx_;
  const int32_t target_;
  const bool counts_;
  const float grad_;
};

struct CrossEntropyBody {
  CrossEntropy kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team, Fault* fault) const {
    store_loss(kernel, team, fault);
  }
};

struct CrossEntropyBackwardBody {
  CrossEntropyBackward kernel;

  template <class Team>
  FT_DEVICE void operator()(const Team& team) const {
    RowGradient gradient(kernel, team.row);
    gradient.total = {kernel.lse[team.row], kernel.residuals[team.row]};
    team.each_pack(kernel.x, gradient);
  }
};

// A block that passes twice over a row of 16-bit elements, and keeps its first `held` columns in
// shared memory meanwhile. The others are the last to be read, and so likely to be in L2 still.
template <class T, int kSize>
struct HoldingTeam : RowTeam<kSize, kWide> {
  using Plain = RowTeam<kSize, kWide>;
  Pack<T, kWide>* packs;
  int32_t held;

  template <class Visitor>
  FT_DEVICE void each_pack(const Array& x, Visitor visit) const {
    Plain::each_pack_of(static_cast<const T*>(x.data),
                        [&](const auto& pack, int64_t column, int64_t index) {
                          if (column < held) packs[column / kWide] = pack;
                          visit(pack, column, index);
                        });
  }

  template <class Visitor>
  FT_DEVICE void each_pack_again(const Array& x, Visitor visit) const {
    Plain::each_pack_of(static_cast<const T*>(x.data), visit, held);
#pragma unroll 2
    for (int32_t column = threadIdx.x * kWide; column < held; column += kSize * kWide)
      visit(Pack<T, kWide>(packs[column / kWide]), column, this->row * this->columns + column);
  }
};

constexpr int kLargestTeam = 1024;

template <class T, int kSize>
__global__ void __launch_bounds__(kSize, kLargestTeam / kSize)
    loss_and_gradient(const CrossEntropyAndGradient kernel, int32_t held, Fault* fault) {
  extern __shared__ uint4 memory[];
  const HoldingTeam<T, kSize> team{RowTeam<kSize, kWide>(kernel.loss),
                                   reinterpret_cast<Pack<T, kWide>*>(memory), held};
  RowGradient gradient(kernel.gradient, team.row);
  gradient.total = store_loss(kernel.loss, team, fault);
  team.each_pack_again(kernel.loss.x, gradient);
}

// Where two rows fit a multiprocessor, one block's loads run under the other's stores.
template <class T>
void launch_holding(const Context& context, const CrossEntropyAndGradient& kernel) {
  constexpr int64_t kRound = kLargestTeam * kWide, kSpareBytes = 2048;
  const int64_t columns = kernel.loss.columns,
                room = (context.shared_bytes - kSpareBytes) / sizeof(T);
  const int32_t held = int32_t(columns <= room ? columns : room / kRound * kRound);
  const bool is_short = 2 * columns <= room;
  launch(context,
         is_short ? loss_and_gradient<T, kLargestTeam / 2> : loss_and_gradient<T, kLargestTeam>,
         {kernel.loss.rows, is_short ? kLargestTeam / 2 : kLargestTeam, held * sizeof(T)}, kernel,
         held, context.fault);
}

}  // namespace cross_entropy

using namespace cross_entropy;

void run(const Context& context, const CrossEntropy& kernel) {
  launch_over_rows(context, CrossEntropyBody{kernel}, is_wide(kernel.columns, kernel.x.data),
                   context.fault);
}

void run(const Context& context, const CrossEntropyBackward& kernel) {
  launch_over_rows(context, CrossEntropyBackwardBody{kernel},
                   is_wide(kernel.columns, kernel.x.data, kernel.dx.data));
}

void run(const Context& context, const CrossEntropyAndGradient& kernel) {
  constexpr int64_t kLeastColumns = 16384;  // A shorter row leaves most of a block idle.
  const CrossEntropy& loss = kernel.loss;
  if (loss.x.dtype == DType::BFloat16 && loss.columns >= kLeastColumns &&
      is_wide(loss.columns, loss.x.data, kernel.gradient.dx.data))
    return launch_holding<BFloat16>(context, kernel);
  run(context, loss);
  run(context, kernel.gradient);
}

}  // namespace ft::gpu
