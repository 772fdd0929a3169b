#pragma once

#include "common/dropout_mask.h"
#include "gpu/context.h"

namespace ft::gpu {

void run(const Context& context, const DropoutMask& kernel);

}  // namespace ft::gpu
