#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

__global__ void next_state(const NextRandomState kernel) {
  *kernel.state = *kernel.generator;
  kernel.generator->advance();
}

__global__ void draw(const Random kernel) {
  const int64_t group = thread_index();
  const RandomWords words = philox(*kernel.state, group);
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    const int64_t index = 4 * group + lane;
    if (index >= kernel.count) return;
    if (kernel.kind == RandomKind::Integer) {
      store_one(kernel.out, index, integer(words.word[lane], kernel.low, kernel.range));
    } else {
      store_one(kernel.out, index,
                kernel.kind == RandomKind::Normal ? normal(words, lane)
                                                  : uniform(words.word[lane], kernel.uniform_bits));
    }
  }
}

// A thread takes kWide elements, in packs of kWidth.
template <int kWidth>
__global__ void __launch_bounds__(kThreads) dropout(const Dropout kernel) {
  static_assert(kWide == 8, "a thread draws two groups of four");
  const int64_t first = thread_index() * kWide;
  const RandomWords groups[] = {philox(*kernel.state, first / 4),
                                philox(*kernel.state, first / 4 + 1)};
#pragma unroll
  for (int start = 0; start < kWide; start += kWidth) {
    if (first + start >= kernel.count) return;
    auto pack = load<kWidth>(kernel.x, first + start);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      pack[i] = groups[(start + i) / 4].word[(start + i) % 4] >= kernel.threshold
                    ? pack[i] * kernel.scale
                    : 0.f;
    }
    store(kernel.out, first + start, pack);
  }
}

}  // namespace

void run(const Context& context, const NextRandomState& kernel) {
  launch(context, next_state, {1, 1}, kernel);
}

void run(const Context& context, const Random& kernel) {
  launch(context, draw, thread_for_each(ceil_div(kernel.count, 4)), kernel);
}

void run(const Context& context, const Dropout& kernel) {
  launch(context,
         is_wide(kernel.count, kernel.x.data, kernel.out.data) ? dropout<kWide> : dropout<1>,
         thread_for_each(ceil_div(kernel.count, kWide)), kernel);
}

}  // namespace ft::gpu
