// A store that no product took on.
#include "gpu/elements.cuh"
#include "gpu/skinny.h"
#include "gpu/store_row.cuh"

namespace ft::gpu {
namespace {

__global__ void store_row(const StoreRow kernel, Fault* fault) {
  const int64_t column = thread_index();
  if (column >= kernel.width) return;
  if (uint16_t* const row = target_of<uint16_t>(kernel, fault))
    row[column] = static_cast<const uint16_t*>(kernel.row.data)[column];
}

}  // namespace

void run(const Context& context, const StoreRow& kernel) {
  launch(context, store_row, thread_for_each(kernel.width), kernel, context.fault);
}

}  // namespace ft::gpu
