#pragma once

#include <cuda.h>

#include "common/attention.h"

namespace ft::sm90 {

// Whether TMA and 16-byte accesses can reach a tensor as it lies.
bool is_tileable(const HeadTensor& tensor, int batch, int positions, int heads);

// The maps of a problem's tensors, for tiles of `rows` positions.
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
