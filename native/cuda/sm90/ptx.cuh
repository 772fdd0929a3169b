// Hopper's instructions for synchronising and for moving tiles, one thin wrapper each.
#pragma once

#include "common/portable.h"
#include "cuda/intrinsics.cuh"
#include "cuda/sm90/box.h"

#ifndef __CUDACC_RTC__
#include <cuda.h>
#else
struct alignas(64) CUtensorMap {
  uint64_t opaque[16];
};
#endif

namespace ft::sm90 {

inline constexpr int kWarpgroupThreads = 128;

FT_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// For a value that a warp's lanes already agree on: lets ptxas keep it, and what follows from it,
// in uniform registers, which is where wgmma takes its descriptors from.
template <class T>
FT_DEVICE T warp_uniform(T value) {
  return __shfl_sync(~0u, value, 0);
}

FT_DEVICE int lane_index() { return threadIdx.x % 32; }
FT_DEVICE int warp_in_group() { return threadIdx.x / 32 % 4; }
FT_DEVICE int warpgroup_index() { return warp_uniform(int(threadIdx.x / kWarpgroupThreads)); }

// True in one lane of the warp.
FT_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kCount>
FT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

FT_DEVICE float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FT_DEVICE float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FT_DEVICE float sqrt_approx(float x) {
  float result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Of each 16-bit half, as an unsigned number.
FT_DEVICE uint32_t greater_halves(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("max.u16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// Fills each 16-bit half with its own sign bit.
FT_DEVICE uint32_t spread_signs(uint32_t pair) {
  uint32_t signs;
  asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(signs) : "r"(pair));
  return signs;
}

// Named barriers. Number 0 belongs to __syncthreads.
FT_DEVICE void barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

FT_DEVICE void barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Orders this thread's ordinary reads and writes of shared memory before what wgmma and the copy
// engine do next.
FT_DEVICE void publish_to_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier. A phase ends when all arrivals, and all the bytes that they announced, are in.
class Barrier {
 public:
  FT_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  FT_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  FT_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives later, once the thread's `copy_chunk`s so far have.
  FT_DEVICE void arrive_after_chunks() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  FT_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  FT_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

FT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// What lies outside the map arrives as zeros.
FT_DEVICE void load_box(void* shared, const CUtensorMap& map, int dim, Box box, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(dim), "r"(box.position), "r"(box.head), "r"(box.batch), "r"(box.shift),
      "r"(done.address())
      : "memory");
}

// Starts the reverse copy, which drops what lies outside the map.
FT_DEVICE void store_box(const void* shared, const CUtensorMap& map, int dim, Box box) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(dim), "r"(box.position), "r"(box.head), "r"(box.batch), "r"(box.shift),
      "r"(shared_address(shared))
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
FT_DEVICE void await_stored_boxes() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

template <class T>
FT_DEVICE void load_bulk(T& shared, const T& global, Barrier& done) {
  static_assert(sizeof(T) % 16 == 0 && alignof(T) >= 16, "bulk copies move 16-byte units");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&shared)),
      "l"(&global), "n"(sizeof(T)), "r"(done.address())
      : "memory");
}

// Starts to copy 16 bytes, without TMA. If they are not wanted it writes zeros and reads nothing.
FT_DEVICE void copy_chunk(uint32_t shared, const void* global, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(
          shared),
      "l"(global), "r"(int(wanted))
      : "memory");
}

// Closes a group of the thread's chunks, and waits for all but its latest kLater groups.
template <int kLater = 0>
FT_DEVICE void await_chunks() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kLater) : "memory");
}

// Written as a branch, each store may take all the work on its address in with it.
FT_DEVICE void store_if(bool wanted, void* global, uint2 words) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}" ::"r"(
                   int(wanted)),
               "l"(global), "r"(words.x), "r"(words.y));
}

FT_DEVICE void store_if(bool wanted, void* global, uint4 words) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"r"(
          int(wanted)),
      "l"(global), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

// Adds four floats to global memory, each atomically, and does not wait.
FT_DEVICE void add_atomically(float4& global, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&global), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

FT_DEVICE void add_atomically(float& global, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(&global), "f"(value) : "memory");
}

// Raises a counter to `value`. Whoever acquires that, anywhere on the GPU, sees what came before.
FT_DEVICE void raise_and_release(int& global, int value) {
  asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(&global), "r"(value) : "memory");
}

FT_DEVICE int load_and_acquire(const int& global) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(&global) : "memory");
  return value;
}

// Each of these moves four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8.
template <bool kTransposed>
FT_DEVICE void load_matrices(uint32_t* matrices, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

FT_DEVICE void store_matrices(uint32_t address, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

FT_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t* matrices) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

}  // namespace ft::sm90
