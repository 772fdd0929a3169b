#pragma once

#include <memory>

#include "common/mods.h"
#include "gpu/context.h"

namespace ft::gpu {

// For a deterministic pass: gives the problem mods whose tables gather ExactSums in scratch memory.
class ExactGradients {
 public:
  ExactGradients(const Context& context, AttentionBackward& problem);

  // Rounds those into the gradients.
  void finish() const;

 private:
  const Context& context_;
  const Mods* given_;
  std::unique_ptr<Mods> exact_;
};

}  // namespace ft::gpu
