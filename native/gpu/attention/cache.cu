#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

template <class Element>
__global__ void append(const FT_GRID_CONSTANT CacheAppend p, int64_t count, Fault* fault) {
  const int64_t index = thread_index();
  if (index >= count) return;
  const int64_t line = index / p.dims, token = line / p.heads;
  const int dim = index % p.dims, head = line % p.heads, step = token % p.count,
            sequence = token / p.count;

  const int32_t length = p.lengths[sequence];
  int64_t entry = sequence, position = int64_t(length) + step;
  if (position < 0 || position >= p.capacity) {
    return report(
        fault,
        {Fault::Length,
         length < 0 ? length : int32_t(lesser<int64_t>(int64_t(length) + p.count, INT32_MAX)),
         p.capacity});
  }
  if (p.pages.table) {
    entry = p.pages.table[int64_t(sequence) * p.pages.per_sequence + position / p.pages.size];
    position %= p.pages.size;
    if (entry < 0 || entry >= p.pages.count)
      return report(fault, {Fault::Page, int32_t(entry), p.pages.count});
  }
  static_cast<Element*>(
      p.cache.data)[p.cache.offset(entry, position, head) + dim * p.cache.dim_stride] =
      static_cast<const Element*>(
          p.fresh.data)[p.fresh.offset(sequence, step, head) + dim * p.fresh.dim_stride];
}

}  // namespace

void run(const Context& context, const CacheAppend& kernel) {
  const int64_t count = int64_t(kernel.batch) * kernel.count * kernel.heads * kernel.dims;
  const int bytes = size_of(kernel.dtype);
  launch(context,
         bytes == 1   ? append<uint8_t>
         : bytes == 2 ? append<uint16_t>
                      : append<uint32_t>,
         thread_for_each(count), kernel, count, context.fault);
}

}  // namespace ft::gpu
