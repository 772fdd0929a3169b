// The decoding kernels of each generation of chip, which are compiled for different architectures.
#pragma once

#include "gpu/attention/paths.h"

namespace ft::portable::decoding {

void launch_turing(const gpu::Context& context, const AttentionForward& problem);
void launch_ampere(const gpu::Context& context, const AttentionForward& problem);
void launch_ampere_float8(const gpu::Context& context, const AttentionForward& problem);
void launch_ampere_invariant(const gpu::Context& context, const AttentionForward& problem);
void launch_modded(const gpu::Context& context, const AttentionForward& problem);

}  // namespace ft::portable::decoding
