// The largest elements of each line.
#include "gpu/lines.cuh"

namespace ft::gpu {
namespace {

// A team to a line. Each pass finds the best of what the last pass's choice beats.
template <class T>
__global__ void __launch_bounds__(kThreads) top_k(const TopK kernel, Teams teams) {
  const int64_t line = int64_t(blockIdx.x) * teams.per_block() + teams.index();
  const int64_t length = line < kernel.outer * kernel.inner ? kernel.length : 0;
  const int64_t start = line_start(kernel, line);
  Best<T> last{};
  for (int64_t rank = 0; rank < kernel.k; ++rank) {
    Best<T> best = Best<T>::none();
    for (int64_t at = teams.member(); at < length; at += teams.size) {
      const auto candidate =
          Best<T>::of(load<1, T>(kernel.x, start + at * kernel.x.strides[1])[0], at);
      if (rank == 0 || last.beats(candidate)) best.absorb(candidate);
    }
    last = teams.combine(best);
    if (teams.member() != 0 || length == 0) continue;
    const int64_t index = dense_index(kernel, line, rank, kernel.k);
    store_one(kernel.values, index, last.value);
    kernel.indices[index] = last.position;
  }
}

// For short lines, such as a router's. A thread to an element counts those that beat it.
template <class T>
__global__ void __launch_bounds__(kThreads) rank_elements(const TopK kernel) {
  const int64_t line = thread_index() / kernel.length;
  if (line >= kernel.outer * kernel.inner) return;
  const int64_t start = line_start(kernel, line);
  const auto element = [&](int at) {
    return Best<T>::of(load<1, T>(kernel.x, start + at * kernel.x.strides[1])[0], at);
  };
  const Best<T> own = element(int(thread_index() - line * kernel.length));
  int rank = 0;
#pragma unroll 4
  for (int at = 0; at < int(kernel.length); ++at) rank += element(at).beats(own);
  if (rank >= kernel.k) return;
  const int64_t index = dense_index(kernel, line, rank, kernel.k);
  store_one(kernel.values, index, own.value);
  kernel.indices[index] = own.position;
}

}  // namespace

void run(const Context& context, const TopK& kernel) {
  // A pass takes about as long as this many comparisons for each element.
  constexpr int64_t kPassCost = 8, kShortLine = 256;
  if (kernel.length <= lesser(kPassCost * kernel.k, kShortLine)) {
    return launch(context,
                  is_floating(kernel.x.dtype) ? rank_elements<float> : rank_elements<int32_t>,
                  thread_for_each(kernel.outer * kernel.inner * kernel.length), kernel);
  }
  Teams teams{1, false};
  while (teams.size < kThreads && teams.size * 8 < kernel.length) teams.size *= 2;
  launch(context, is_floating(kernel.x.dtype) ? top_k<float> : top_k<int32_t>,
         {ceil_div(kernel.outer * kernel.inner, teams.per_block()), kThreads}, kernel, teams);
}

}  // namespace ft::gpu
