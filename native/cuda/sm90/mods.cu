#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch_backward.cuh"
#include "cuda/sm90/launch_forward.cuh"
#include "cuda/sm90/mod_variant.cuh"

void ft::sm90::modded_forward(const gpu::Context& context, const AttentionForward& problem) {
  forward_as<ModVariant<gpu::AnyMods>>(context, problem);
}

void ft::sm90::modded_backward(const gpu::Context& context, const AttentionBackward& problem) {
  problem.mods->score.step_count > 0 ? backward_as<ModVariant<gpu::AnyMods>>(context, problem)
                                     : backward_as<ModVariant<gpu::AnyMaskMod>>(context, problem);
}
