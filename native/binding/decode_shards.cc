// The decoding of the launches that sharded tensors need.
#include "binding/operands.h"

namespace ft {

void decode(Arguments& arguments, DropoutMask& kernel) {
  kernel.state = random_state(arguments.tensor());
  const TensorView& kept = arguments.tensor();
  kernel.count = kept.count();
  kernel.kept = static_cast<bool*>(typed(kept, DType::Bool, kernel.count).data);
  float scale;
  decode_probability(arguments, kernel.threshold, scale);
  kernel.first = arguments.integer(0, kMaxCount);
  kernel.rank = kept.rank;
  for (int dim = 0; dim < kept.rank; ++dim) {
    kernel.sizes[dim] = kept.sizes[dim];
    kernel.strides[dim] = arguments.integer(0, kMaxCount / greater<int64_t>(kept.sizes[dim], 1));
  }
}

void decode(Arguments& arguments, Collective& kernel) {
  kernel.kind = Collective::Kind(arguments.integer(0, Collective::Wait));
  kernel.group = arguments.integer(0, INT32_MAX);
  kernel.ranks = arguments.integer(1, INT32_MAX);
  kernel.to = arguments.integer(0, kernel.ranks - 1);
  kernel.from = arguments.integer(0, kernel.ranks - 1);
  kernel.overlaps = arguments.integer(0, 1);
  const TensorView& in = arguments.tensor();
  kernel.count = in.count() / kernel.parts_in();
  kernel.in = dense(in, kernel.count * kernel.parts_in());
  kernel.out = typed(arguments.tensor(), in.dtype, kernel.count * kernel.parts_out());
}

}  // namespace ft
