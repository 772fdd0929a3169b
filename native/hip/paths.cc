#include "gpu/attention/paths.h"

#include "hip/mfma/families.h"

namespace ft {
namespace {

template <class Problem>
void run_family(const gpu::Context& context, const Problem& p) {
  if (p.mods) return mma::modded(context, p);
  if (p.dtype == DType::Float16) return mma::float16(context, p);
  if (p.dtype == DType::BFloat16) return mma::bfloat16(context, p);
  mma::float32(context, p);
}

}  // namespace

bool vendor::has_path(const gpu::Context&, AttentionPath path) {
  return path == AttentionPath::PortableMfma;
}

bool vendor::needs_packed_keys(const AttentionProblem&) { return false; }

bool vendor::reads_pages(const AttentionProblem&) { return false; }

bool vendor::has_tall_tiles(const AttentionProblem&) { return false; }

bool vendor::scores_as_decoding_does(const AttentionProblem&) { return true; }

void vendor::forward(const gpu::Context& context, const AttentionForward& problem) {
  run_family(context, problem);
}

void vendor::backward(const gpu::Context& context, const AttentionBackward& problem) {
  run_family(context, problem);
}

}  // namespace ft
