#pragma once

#include <cstring>

#include "common/device.h"
#include "gpu/blas.h"
#include "gpu/collectives.h"
#include "gpu/dropout_mask.h"
#include "gpu/kernels.h"
#include "gpu/modules.h"
#include "gpu/skinny.h"

namespace ft::gpu {

class StreamExecutor final : public Executor {
 public:
  // Queues all that `work` gives the executor, and gives the count of those kernels.
  template <class Work>
  static size_t issue(const Context& context, Collectives& collectives, const Work& work) {
    StreamExecutor executor(context, collectives);
    work(executor);
    executor.skinny_.flush(context);
    return executor.kernels_;
  }

#define FT_DEFINE_RUN(type)                    \
  void run(const type& kernel) override {      \
    ++kernels_;                                \
    if (skinny_.add(context_, kernel)) return; \
    skinny_.flush(context_);                   \
    context_.scratch.begin_launch();           \
    start(kernel);                             \
  }
  FT_ALL_KERNELS(FT_DEFINE_RUN)
#undef FT_DEFINE_RUN

 private:
  StreamExecutor(const Context& context, Collectives& collectives)
      : context_(context), collectives_(collectives) {}

  template <class Kernel>
  void start(const Kernel& kernel) {
    gpu::run(context_, kernel);
  }

  void start(const Interpreted&) {
    throw Error("NOT_SUPPORTED", "a GPU runs an expression only once it is compiled");
  }

  void start(const Generated& kernel) {
    Generated ready = kernel;
    if (kernel.fault_offset >= 0)
      std::memcpy(&ready.parameters[kernel.fault_offset], &context_.fault, sizeof(Fault*));
    context_.modules->launch(context_, ready, nullptr,
                             kernel.starts_early ? Start::Early : Start::InOrder);
  }

  void start(const FusedMatmul& kernel) { context_.blas->multiply(context_, kernel); }
  void start(const Collective& kernel) { collectives_.run(context_, kernel); }

  const Context& context_;
  Collectives& collectives_;
  SkinnyQueue skinny_;
  size_t kernels_ = 0;
};

}  // namespace ft::gpu
