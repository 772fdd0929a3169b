#pragma once

#include <cuda.h>

#include "cuda/sm90/box.h"

namespace ft::sm90 {

// For boxes of `rows` positions by one panel. tensor_map.h says what a ragged map is.
CUtensorMap encode_map(const HeadTensor& tensor, DType dtype, int batch, int positions, int heads,
                       int dims, int rows, bool ragged);

}  // namespace ft::sm90
