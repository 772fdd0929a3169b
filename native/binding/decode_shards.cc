// The decoding of the launches that sharded tensors need.
#include "binding/operands.h"

namespace ft {

void decode(const args::DropoutMask& given, DropoutMask& kernel) {
  kernel.state = random_state(given.state);
  const TensorView& kept = given.kept;
  kernel.count = kept.count();
  kernel.kept = static_cast<bool*>(typed(kept, DType::Bool, kernel.count).data);
  float scale;
  decode_probability(given.p, kernel.threshold, scale);
  kernel.first = given.first;
  kernel.rank = kept.rank;
  require(int(given.strides.size()) == kept.rank, "a stride for each dim");
  for (int dim = 0; dim < kept.rank; ++dim) {
    kernel.sizes[dim] = kept.sizes[dim];
    kernel.strides[dim] = given.strides[dim];
    require(kernel.strides[dim] <= kMaxCount / greater<int64_t>(kept.sizes[dim], 1),
            "a tensor of at most 2^53 elements");
  }
}

void decode(const args::Collective& given, Collective& kernel) {
  kernel.kind = given.kind;
  kernel.group = bounded(given.group, 0, INT32_MAX);
  kernel.ranks = bounded(given.ranks, 1, INT32_MAX);
  kernel.to = bounded(given.to, 0, kernel.ranks - 1);
  kernel.from = bounded(given.from, 0, kernel.ranks - 1);
  kernel.overlaps = given.overlaps;
  const TensorView& in = given.source;
  kernel.count = in.count() / kernel.parts_in();
  kernel.in = dense(in, kernel.count * kernel.parts_in());
  kernel.out = typed(given.target, in.dtype, kernel.count * kernel.parts_out());
}

}  // namespace ft
