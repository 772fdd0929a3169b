// Running sums.
#include "gpu/lines.cuh"

namespace ft::gpu {
namespace {

// A warp to a line, scanning its width at a time by a butterfly.
template <class T>
__global__ void __launch_bounds__(kThreads) cumsum(const Cumsum kernel, Fault* fault) {
  const int64_t line = thread_index() / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (line >= kernel.outer * kernel.inner) return;
  T carried = 0;
  for (int64_t first = 0; first < kernel.length; first += kWarpSize) {
    const bool inside = first + lane < kernel.length;
    const int64_t at = kernel.reverse ? kernel.length - 1 - first - lane : first + lane;
    const T term =
        inside ? load<1, T>(kernel.x, line_start(kernel, line) + at * kernel.x.strides[1])[0] : 0;
    T prefix = term, total = term;
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      const T other = shuffle_xor(total, lanes);
      if (lane & lanes) prefix = scalar::add(prefix, other);
      total = scalar::add(total, other);
    }
    prefix = scalar::add(carried, prefix);
    if (inside) store_one(kernel.out, dense_index(kernel, line, at, kernel.length), prefix);
    // Sums wrap, so those before the first that overflows are right in any order.
    if constexpr (kIsInteger<T>)
      report(fault, fault_of<ScalarFunction::add>(scalar::sub(prefix, term), term));
    carried = scalar::add(carried, total);
  }
}

}  // namespace

void run(const Context& context, const Cumsum& kernel) {
  launch(context, is_floating(kernel.x.dtype) ? cumsum<float> : cumsum<int32_t>,
         thread_for_each(kernel.outer * kernel.inner * kWarpSize), kernel, context.fault);
}

}  // namespace ft::gpu
