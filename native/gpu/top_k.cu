// The largest elements of each line.
#include "gpu/lines.cuh"

namespace ft::gpu {
namespace {

// A block to a line. Each pass finds the best of what the last pass's choice beats.
template <class T>
__global__ void __launch_bounds__(kThreads) top_k(const TopK kernel) {
  const int64_t line = blockIdx.x, start = line_start(kernel, line);
  Best<T> last{};
  for (int64_t rank = 0; rank < kernel.k; ++rank) {
    Best<T> best = Best<T>::none();
    for (int64_t at = threadIdx.x; at < kernel.length; at += kThreads) {
      const auto candidate =
          Best<T>::of(load<1, T>(kernel.x, start + at * kernel.x.strides[1])[0], at);
      if (rank == 0 || last.beats(candidate)) best.absorb(candidate);
    }
    last = Teams{kThreads, false}.combine(best);
    if (threadIdx.x != 0) continue;
    const int64_t index = dense_index(kernel, line, rank, kernel.k);
    store_one(kernel.values, index, last.value);
    kernel.indices[index] = last.position;
  }
}

}  // namespace

void run(const Context& context, const TopK& kernel) {
  launch(context, is_floating(kernel.x.dtype) ? top_k<float> : top_k<int32_t>,
         {kernel.outer * kernel.inner, kThreads}, kernel);
}

}  // namespace ft::gpu
