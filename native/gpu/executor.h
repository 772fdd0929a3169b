#pragma once

#include <cstring>

#include "common/device.h"
#include "gpu/blas.h"
#include "gpu/collectives.h"
#include "gpu/dropout_mask.h"
#include "gpu/kernels.h"
#include "gpu/modules.h"

namespace ft::gpu {

class StreamExecutor final : public Executor {
 public:
  StreamExecutor(const Context& context, Collectives& collectives)
      : context_(context), collectives_(collectives) {}

#define FT_DEFINE_RUN(type)               \
  void run(const type& kernel) override { \
    context_.scratch.begin_launch();      \
    gpu::run(context_, kernel);           \
  }
  FT_KERNELS(FT_DEFINE_RUN)
  FT_DEFINE_RUN(DropoutMask)
#undef FT_DEFINE_RUN

  void run(const Interpreted&) override {
    throw Error("NOT_SUPPORTED", "a GPU runs an expression only once it is compiled");
  }

  void run(const Generated& kernel) override {
    if (kernel.fault_offset < 0) return context_.modules->launch(context_, kernel);
    Generated reporting = kernel;
    std::memcpy(&reporting.parameters[kernel.fault_offset], &context_.fault, sizeof(Fault*));
    context_.modules->launch(context_, reporting);
  }

  void run(const FusedMatmul& kernel) override {
    context_.scratch.begin_launch();
    context_.blas->multiply(context_, kernel);
  }

  void run(const Collective& kernel) override { collectives_.run(context_, kernel); }

 private:
  Context context_;
  Collectives& collectives_;
};

}  // namespace ft::gpu
