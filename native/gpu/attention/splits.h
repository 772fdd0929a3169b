// Where a pass has too few jobs to keep the GPU busy, these cut each into parts, whose results go
// to scratch memory and are then merged in a fixed order. A launcher runs `problem()` in place of
// the whole, and then calls `merge`. costs.h decides on the number of parts, which is mostly 1.
#pragma once

#include "gpu/attention/costs.h"
#include "gpu/context.h"

namespace ft::gpu {

// The forward pass: several jobs share out the keys of a tile of queries.
class KeySplit {
 public:
  KeySplit(const Context& context, const AttentionForward& whole, const Pace& pace);

  const AttentionForward& problem() const { return parts_; }
  void merge() const;

 private:
  const Context& context_;
  const AttentionForward& whole_;
  AttentionForward parts_;
};

// The backward pass: several jobs share out the query heads of a tile of keys. To the kernels that
// is a problem with more key heads and smaller groups.
class GroupSplit {
 public:
  GroupSplit(const Context& context, const AttentionBackward& whole, const Pace& pace);

  const AttentionBackward& problem() const { return parts_; }
  void merge() const;

 private:
  const Context& context_;
  const AttentionBackward& whole_;
  AttentionBackward parts_;
};

}  // namespace ft::gpu
