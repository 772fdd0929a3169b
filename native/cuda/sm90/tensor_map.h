#pragma once

#include <cuda.h>

#include "common/attention.h"
#include "cuda/sm90/box.h"

namespace ft::sm90 {

// The maps of a problem's tensors, for tiles of `rows` positions: [1, batch, head, position, dim].
//
// TMA fills with zeros only past the end of a map, and a ragged sequence ends sooner, before rows
// that may hold NaN. So a ragged map is [shift, wrap, head, position, dim], with kRaggedRows
// positions, and box.h puts the sequence's end at the map's. Its start must stay the tensor's own:
// a tile that lies wholly outside the map faults if nothing is mapped there.
struct TensorMaps {
  const AttentionProblem& problem;

  CUtensorMap q(int rows) const { return of_queries(problem.q, problem.head_dim, rows); }
  CUtensorMap k(int rows) const { return of_keys(problem.k, problem.head_dim, rows); }
  CUtensorMap v(int rows) const { return of_keys(problem.v, problem.value_dim, rows); }
  CUtensorMap like_out(const HeadTensor& tensor, int rows) const {
    return of_queries(tensor, problem.value_dim, rows);
  }

 private:
  CUtensorMap of_queries(const HeadTensor& tensor, int dims, int rows) const;
  CUtensorMap of_keys(const HeadTensor& tensor, int dims, int rows) const;
};

}  // namespace ft::sm90
