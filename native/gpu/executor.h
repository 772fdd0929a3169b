#pragma once

#include "common/device.h"
#include "gpu/kernels.h"

namespace ft::gpu {

class StreamExecutor final : public Executor {
 public:
  explicit StreamExecutor(const Context& context) : context_(context) {}

#define FT_DEFINE_RUN(type)               \
  void run(const type& kernel) override { \
    context_.scratch.begin_launch();      \
    gpu::run(context_, kernel);           \
  }
  FT_KERNELS(FT_DEFINE_RUN)
#undef FT_DEFINE_RUN

 private:
  Context context_;
};

}  // namespace ft::gpu
