#pragma once

#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

// From a tile of the pass over keys.
template <int kColumns>
FT_DEVICE void add_bias_gradient(const ScoreTensor& d_bias, Accumulator<kColumns>& d_scores,
                                 const Sequence& s, Patch patch) {
  if (!d_bias.data) return;
  patch = opaque(patch);
  const int key = patch.first_row + thread_row(), query = patch.first_column + thread_column();
  float* corner = static_cast<float*>(d_bias.data) +
                  d_bias.offset(s.entry, patch.head, s.first_query + query, s.first_key + key);
  const int keys_left = s.band.keys - key, queries_left = s.band.queries - query;
  d_scores.each([&](float gradient, int half, int column) {
    if (8 * half < keys_left && column < queries_left && gradient != 0.f)
      add_atomically(corner[8 * half * d_bias.key_stride + column * d_bias.query_stride], gradient);
  });
}

}  // namespace ft::sm90
