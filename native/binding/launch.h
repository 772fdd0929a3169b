// From the words of a call to kernels' checked parameters.
#pragma once

#include "binding/arguments.h"

namespace ft {

// Checks each launch and gives it to the executor.
void issue(const std::vector<double>& words, Executor& executor,
           const std::vector<Binding>& bindings);

// One for each kernel, in decode*.cc: fills its parameters, or throws.
#define FT_DECLARE_DECODE(type) void decode(const args::type& given, type& kernel);
FT_ALL_KERNELS(FT_DECLARE_DECODE)
#undef FT_DECLARE_DECODE

// All of a product but the dtype of its result.
void decode_product(const args::Matmul& given, Matmul& kernel);

}  // namespace ft
