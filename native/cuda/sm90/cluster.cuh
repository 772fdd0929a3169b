// Hopper's instructions for the blocks of a cluster, which can reach each other's shared memory.
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace ft::sm90 {

// Every thread of the cluster calls this. Barriers that were set up before it may then be used.
FT_DEVICE void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

// For wgmma's descriptors. In a cluster, the high bits of a shared address say which block's it is.
FT_DEVICE uint32_t own_address(uint32_t address) { return address & 0x3FFFF; }
FT_DEVICE uint32_t own_address(const void* pointer) { return own_address(shared_address(pointer)); }

template <class Matrix>
FT_DEVICE Matrix in_own_block(Matrix matrix) {
  return {own_address(matrix.address)};
}

// At the same barrier of the cluster's `block`.
FT_DEVICE void arrive_in_block(Barrier& barrier, int block) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(barrier.address()),
      "r"(block)
      : "memory");
}

// As `load_box`, but one read of L2 fills the same place in both blocks of a pair, and signals both
// of their barriers.
FT_DEVICE void load_box_for_pair(void* shared, const CUtensorMap& map, int dim, Box box,
                                 Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(dim), "r"(box.position), "r"(box.head), "r"(box.batch), "r"(box.shift),
      "r"(done.address()), "h"(uint16_t(0b11))
      : "memory");
}

}  // namespace ft::sm90
