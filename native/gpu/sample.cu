// Drawing classes, with a block for each row. The passes after the first come from L2.
#include "common/sampling.h"
#include "gpu/elements.cuh"
#include "gpu/warp.cuh"

namespace ft::gpu {
namespace {

using sampling::Best;
using sampling::Crossing;
using sampling::kBins;

constexpr int kBlockThreads = 1024, kWarps = kBlockThreads / kWarpSize;
constexpr int kOwnBins = kBins / kBlockThreads;

// Shared memory adds 32 bits in one instruction, and 64 only in a loop.
struct Bin {
  uint32_t low, high;
};

struct SharedMemory {
  Bin bins[kBins];
  uint64_t totals[kWarps];
  Best bests[kWarps];
  Crossing crossing;
};

FT_DEVICE Best best_in_warp(Best own) {
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2)
    own = own.with({shuffle_xor(own.logit, lanes), shuffle_xor(own.index, lanes)});
  return own;
}

// The Team of common/sampling.h.
template <int kWidth>
class SamplingBlock {
 public:
  FT_DEVICE SamplingBlock(SharedMemory& shared, const float* logits, int32_t classes)
      : shared_(shared), logits_(logits), classes_(classes) {
    for (int i = 0; i < kOwnBins; ++i) own_bins()[i] = {};
  }

  template <class Visitor>
  FT_DEVICE void each(float floor, Visitor visit) const {
    constexpr int kInFlight = 4, kStep = kBlockThreads * kWidth;
    using Values = Pack<float, kWidth>;
#pragma unroll 1
    for (int32_t first = threadIdx.x * kWidth; first < classes_; first += kInFlight * kStep) {
      Values values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t at = first + i * kStep;
        values[i] =
            at < classes_ ? *reinterpret_cast<const Values*>(logits_ + at) : Values::of(-kInfinity);
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kWidth; ++i) {
        const float logit = values[i / kWidth][i % kWidth];
        if (!(logit < floor)) visit(first + i / kWidth * kStep + i % kWidth, logit);
      }
    }
  }

  template <class Visitor>
  FT_DEVICE void each_from(int32_t first, int32_t step, Visitor visit) const {
    for (int32_t index = first + threadIdx.x * step; index < classes_;
         index += kBlockThreads * step)
      visit(index, logits_[index]);
  }

  FT_DEVICE Best best(Best own) const {
    own = best_in_warp(own);
    if (threadIdx.x % kWarpSize == 0) shared_.bests[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    return best_in_warp(shared_.bests[threadIdx.x % kWarps]);
  }

  FT_DEVICE void add(uint32_t bin, uint64_t amount) const {
    if (amount == 0) return;
    const uint32_t low = uint32_t(amount), before = atomicAdd(&shared_.bins[bin].low, low);
    const uint32_t high = uint32_t(amount >> 32) + (before + low < low);
    if (high > 0) atomicAdd(&shared_.bins[bin].high, high);
  }

  template <class TargetOf>
  FT_DEVICE Crossing cross(TargetOf target_of) const {
    __syncthreads();
    uint64_t amounts[kOwnBins], total = 0, before = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      total += amounts[i] = bit_cast<uint64_t>(own_bins()[i]);
      own_bins()[i] = {};
    }
    scan_warp(before, total);
    const int warp = threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) shared_.totals[warp] = total;
    __syncthreads();
    total = 0;
#pragma unroll 4
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) before += total;
      total += shared_.totals[other];
    }

    const uint64_t target = target_of(total);
#pragma unroll
    for (int i = 0; i < kOwnBins; before += amounts[i++]) {
      const uint32_t bin = threadIdx.x * kOwnBins + i;
      if (before < target && (before + amounts[i] >= target || bin == kBins - 1))
        shared_.crossing = {bin, target - before};
    }
    __syncthreads();
    return shared_.crossing;
  }

 private:
  FT_DEVICE Bin* own_bins() const { return shared_.bins + threadIdx.x * kOwnBins; }

  SharedMemory& shared_;
  const float* const logits_;
  const int32_t classes_;
};

template <int kWidth>
__global__ void __launch_bounds__(kBlockThreads) sample_rows(const Sample kernel) {
  __shared__ SharedMemory shared;
  SamplingBlock<kWidth> block(shared, kernel.logits + blockIdx.x * kernel.classes,
                              int32_t(kernel.classes));
  const Sample::Settings settings = kernel.settings[blockIdx.x];
  const int32_t drawn = sampling::draw(block, settings);
  if (threadIdx.x == 0) kernel.out[blockIdx.x] = drawn;
}

}  // namespace

void run(const Context& context, const Sample& kernel) {
  launch(context, is_wide(kernel.classes, kernel.logits) ? sample_rows<4> : sample_rows<1>,
         {kernel.rows, kBlockThreads}, kernel);
}

}  // namespace ft::gpu
