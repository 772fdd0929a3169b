#include "cuda/sm90/attention.h"
#include "cuda/sm90/launch.cuh"

namespace ft::sm90 {

void forward(const gpu::Context& context, const AttentionForward& problem) {
  with_types(problem, [&](auto element, auto shapes) {
    launch_forward<decltype(element), typename decltype(shapes)::Forward>(context, problem,
                                                                          BandVariant(problem));
  });
}

}  // namespace ft::sm90
