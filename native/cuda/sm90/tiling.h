#pragma once

#include "gpu/attention/plan.h"

namespace ft::sm90 {

using gpu::Axis;

// Jobs are tiles of `length` along `axis`, and visit tiles of `other_length`.
struct Tiling {
  Axis axis;
  int length, other_length;
  int lead = 0;  // How far before position 0 the first job may start.
  bool is_chained =
      false;  // Whether each must visit all that the band leaves it, to take its turn.
};

}  // namespace ft::sm90
