// What the decoding kernels need to know of each generation of chip. gpu/attention/decode/shape.cuh
// states the interface.
#pragma once

#include "cuda/mma/traits.cuh"

namespace ft::portable::decoding {

// These wait for less than a __threadfence does.
struct OrderedCounter {
  static FT_DEVICE uint32_t increment(uint32_t* count, uint32_t highest) {
    uint32_t former;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(former)
                 : "l"(count), "r"(highest)
                 : "memory");
    return former;
  }

  static FT_DEVICE uint32_t read(const uint32_t* count) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
    return value;
  }
};

// For sm_80 and all later chips. Two tiles in flight for each of two blocks fill Hopper's
// memory system, and more slow it down.
struct Ampere {
  template <class T>
  using Mma = mma::Ampere<T>;
  using Counter = OrderedCounter;

  class CacheCopier {
   public:
    FT_DEVICE explicit CacheCopier(bool evict_first) {
      uint64_t first, usual;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
      asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(usual));
      policy_ = evict_first ? first : usual;
    }

    // A whole warp calls this.
    FT_DEVICE void copy(void* to, const void* from, bool wanted) const {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
                   :
                   : "r"(mma::hinted_address(to)), "l"(from), "r"(wanted ? 16 : 0), "l"(policy_));
    }

   private:
    uint64_t policy_;
  };

  static constexpr int kSharedBytes = 99 * 1024, kMaxSlots = 3;
};

// Its copies pass through registers and cannot run ahead, so other blocks hide their latency, and
// one slot leaves the most room for those.
struct Turing {
  template <class T>
  using Mma = mma::Turing<T>;
  using Counter = OrderedCounter;

  struct CacheCopier : mma::DirectCopies {
    FT_DEVICE explicit CacheCopier(bool) {}  // L2 takes no hints before sm_80.
  };

  static constexpr int kSharedBytes = 64 * 1024, kMaxSlots = 1;
};

}  // namespace ft::portable::decoding
