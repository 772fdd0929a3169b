// Products of a few tokens with a weight, as in decoding. They wait on reading the weight, and are
// so short that the gaps between launches count as much.
#pragma once

#include <optional>

#include "common/gpu_kernels.h"
#include "gpu/context.h"

namespace ft::gpu {

// out[m, n] = x[m, k] * the transpose of weight[n, k] + bias[n], for several weights and one x.
struct SkinnyProducts {
  static constexpr int kMost = 4;

  struct Product {
    const char* weight;
    int64_t pitch;  // In bytes.
    const float* scales;
    const uint8_t* zeros;
    Array bias, out;
    int32_t n;
    // With `turn`, both optional: the result once it is turned, and a store of the last of the two.
    void* turned;
    StoreRow stored;
  };

  // With this, x has one token and is a result too: the RMS norm of `x` plus any `addend`, which is
  // stored as `sum`. All but `rstd` are [k], in x's dtype.
  struct Norm {
    static constexpr int kMostColumns = 8192;

    const void *x, *addend, *weight;
    void* sum;
    float* rstd;
    float epsilon;
  };

  // With this, there is one token and two products of one size. `activated` gets the SiLU of the
  // first's result, and `out` that times the second's. All four are in x's dtype.
  struct Gate {
    void *activated, *out;
  };

  // With this, there is one token, and each product's rows are heads of twice `pairs`, which is a
  // power of two. A head's two halves are turned as by the Rotary kernel.
  struct Turn {
    static constexpr int kLeastPairs = 16;

    const float *cos, *sin;
    int32_t pairs;
  };

  Array x;
  int64_t x_pitch;  // In elements.
  int32_t m, k;
  DType codes;    // That of x, or as in QuantizedWeight.
  int32_t group;  // Likewise, or 0.
  int32_t count;
  Product products[kMost];
  Norm norm;
  Gate gate;
  Turn turn;

  int64_t row_bytes() const { return codes == DType::Int32 ? k / 2 : int64_t(k) * size_of(codes); }
};

namespace vendor {
bool has_kernel_for(const Context& context, const SkinnyProducts& products);
void multiply(const Context& context, const SkinnyProducts& products);
}  // namespace vendor

void run(const Context& context, const StoreRow& kernel);

// Holds skinny products back, so that neighbours which share their input become one launch. After a
// FusedNorm they also take on that, the residual sum before it, and what follows them: a gate, or
// rotary embeddings and writes to a cache.
class SkinnyQueue {
 public:
  // False for a kernel that it does not take, which may run only after `flush`.
  bool add(const Context& context, const Pointwise& kernel);
  bool add(const Context& context, const FusedNorm& kernel);
  bool add(const Context& context, const Rotary& kernel);
  bool add(const Context& context, const StoreRow& kernel);
  bool add(const Context& context, const Matmul& kernel);
  bool add(const Context& context, const FusedMatmul& kernel);
  bool add(const Context& context, const QuantizedMatmul& kernel);
  template <class Kernel>
  bool add(const Context&, const Kernel&) {
    return false;
  }

  void flush(const Context& context);

 private:
  bool hold(const Context& context, const SkinnyProducts& one);
  bool hold_gate(const Context& context, const Pointwise& kernel);
  bool can_extend() const { return held_.norm.x && !held_.gate.out && !activation_; }
  bool hold_extended(const SkinnyProducts& extended);

  // In the order that they came. It holds either the first two or the last two.
  std::optional<Pointwise> sum_;
  std::optional<Norm> norm_;
  SkinnyProducts held_{};
  std::optional<Pointwise> activation_;
};

}  // namespace ft::gpu
