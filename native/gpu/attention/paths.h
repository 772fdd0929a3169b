// The families of attention kernels. dispatch.cc chooses one, and first sees to it that
//
//   - there is at least one sequence, one query and one key in the tensors;
//   - `head_dim` and `value_dim` are multiples of 8, and every HeadTensor has a `dim_stride` of 1
//     and rows that start on 16 bytes, with no stride of 0 along a dim of more than one;
//   - with Float8 queries, the path is Sm90; with Float8 keys, the two dims are multiples of 16, in
//   `out` too;
//   - bad offsets and lengths are reported, and the rows outside every sequence are filled.
//
// So a path writes exactly the rows within each sequence's lengths, and checks only pages.
#pragma once

#include "common/attention.h"
#include "gpu/context.h"

namespace ft::vendor {

bool has_path(const gpu::Context& context, AttentionPath path);
// Whether `forward` and `backward` need k and v dense, even where their strides meet the terms
// above.
bool needs_packed_keys(const AttentionProblem& problem);
// Whether the backward pass would find the scores that `portable::decode` had, closely enough to
// use its `lse`.
bool scores_as_decoding_does(const AttentionProblem& problem);

// Whether `forward` can read the problem's pages where they lie.
bool reads_pages(const AttentionProblem& problem);
// Whether it has tiles of 64 rows or more, which run at several times the decoding kernels' speed.
bool has_tall_tiles(const AttentionProblem& problem);

// They run the family that `problem.path` names.
void forward(const gpu::Context& context, const AttentionForward& problem);
void backward(const gpu::Context& context, const AttentionBackward& problem);

}  // namespace ft::vendor

namespace ft::portable {

// The forward pass for few queries against many keys, and for pages at any number of queries. It
// has no bias, segments or dropout, and packed queries only over pages. It reports bad lengths
// itself, which saves a launch.
void decode(const gpu::Context& context, const AttentionForward& problem);

}  // namespace ft::portable
