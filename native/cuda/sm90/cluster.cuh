// Hopper's instructions for the blocks of a cluster, which can reach each other's shared memory.
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace ft::sm90 {

FT_DEVICE int place_in_pair() { return blockIdx.x % 2; }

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

// Stores a word at the same place in the cluster's `block`, as a copy of 4 bytes that signals
// `done` there.
FT_DEVICE void send_to_block(uint32_t& place, uint32_t word, Barrier& done, int block) {
  asm volatile(
      "{.reg .b32 to, there; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 there, "
      "%2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [there];}" ::"r"(
          shared_address(&place)),
      "r"(word), "r"(done.address()), "r"(block)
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
