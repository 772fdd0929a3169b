// A thread turns a few pairs of one head, or passes as many of the dims that follow them through.
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kThreads) turn(const FT_GRID_CONSTANT Rotary kernel) {
  admit_next_kernel();
  const uint32_t parts = uint32_t(kernel.dims - kernel.pairs) / kWidth;
  int64_t line = thread_index(), x = 0, out = 0, angle = 0;
  const auto take = [&](int64_t size) {
    const int64_t rest = line >> 32 ? line / size : uint32_t(line) / uint32_t(size);
    const int64_t digit = line - rest * size;
    return line = rest, digit;
  };
  const int64_t first = take(parts) * kWidth;
#pragma unroll
  for (int dim = 2; dim >= 0; --dim) {
    const int64_t at = take(kernel.sizes[dim]);
    x += at * kernel.x.strides[dim], out += at * kernel.out.strides[dim];
    angle += at * kernel.angle_strides[dim];
  }
  await_last_kernel();
  if (line > 0) return;

  const auto read = [&](int64_t dim) { return load<kWidth>(kernel.x, x + dim); };
  if (first >= kernel.pairs)
    return store(kernel.out, out + kernel.pairs + first, read(kernel.pairs + first));
  const int64_t near = kernel.interleaved ? 2 * first : first,
                far = near + (kernel.interleaved ? kWidth : kernel.pairs);
  const auto cos = load<kWidth>({const_cast<float*>(kernel.cos), DType::Float32}, angle + first),
             sin = load<kWidth>({const_cast<float*>(kernel.sin), DType::Float32}, angle + first);
  Pack<float, kWidth> values[] = {read(near), read(far)};
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (kernel.interleaved) {
      kernel.turn(values[2 * i / kWidth][2 * i % kWidth],
                  values[(2 * i + 1) / kWidth][(2 * i + 1) % kWidth], cos[i],
                  sin[i] * kernel.direction);
    } else {
      kernel.turn(values[0][i], values[1][i], cos[i], sin[i] * kernel.direction);
    }
  }
  store(kernel.out, out + near, values[0]);
  store(kernel.out, out + far, values[1]);
}

bool runs_wide(const Rotary& kernel) {
  int64_t steps = kernel.dims | kernel.pairs;
  for (int dim = 0; dim < 3; ++dim) {
    if (kernel.sizes[dim] > 1)
      steps |= kernel.x.strides[dim] | kernel.out.strides[dim] | kernel.angle_strides[dim];
  }
  return is_wide(steps, kernel.x.data, kernel.out.data, kernel.cos, kernel.sin);
}

}  // namespace

void run(const Context& context, const Rotary& kernel) {
  with_width(runs_wide(kernel), [&](auto width) {
    launch_early(context, turn<decltype(width)::value>,
                 thread_for_each(kernel.heads() * (kernel.dims - kernel.pairs) / width), kernel);
  });
}

}  // namespace ft::gpu
