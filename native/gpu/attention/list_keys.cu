#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// A warp to a row.
__global__ void list_keys(const FT_GRID_CONSTANT ListKeys p, Fault* fault) {
  constexpr int kAtOnce = 4;  // Loads that a lane has in flight.
  const int64_t row = thread_index() / kWarpSize;
  if (row >= p.rows()) return;
  const int lane = threadIdx.x % kWarpSize;
  const Span visible = p.visible(row);
  const int32_t first_page = p.first_page(row);
  int32_t* const listed = p.table + row * p.count;

  int32_t length = 0;
  for (int32_t first = 0; first < p.count; first += kAtOnce * kWarpSize) {
    int32_t keys[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int32_t place = first + i * kWarpSize + lane;
      keys[i] = place < p.count ? p.indices[row * p.count + place] : -1;
    }
#pragma unroll
    for (const int32_t key : keys) {
      if (key >= p.keys) report(fault, {Fault::Index, key, p.keys});
      const LaneMask kept = lanes_where(visible.contains(key));
      if (visible.contains(key))
        listed[length + count_lanes(kept & ((LaneMask(1) << lane) - 1))] =
            first_page + key * p.sets;
      length += count_lanes(kept);
    }
  }
  for (int32_t place = length + lane; place < p.count; place += kWarpSize) listed[place] = -1;
  if (lane == 0) p.lengths[row] = length;
}

}  // namespace

void run(const Context& context, const ListKeys& kernel) {
  launch(context, list_keys, thread_for_each(kernel.rows() * kWarpSize), kernel, context.fault);
}

}  // namespace ft::gpu
