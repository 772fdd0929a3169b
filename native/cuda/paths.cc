#include "gpu/attention/paths.h"

#include "cuda/mma/families.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/box.h"

namespace ft::vendor {
namespace {

// The shortest sequences would leave three quarters of even one wgmma's rows empty.
bool takes_wgmma(const AttentionProblem& p) {
  if (p.path != AttentionPath::Sm90 || p.dtype == DType::Float32) return false;
  return p.mods || p.is_wide() || p.dtype == DType::Float8 || !mma::fits_one_warp(p, 1);
}

template <class Problem>
void run_family(const gpu::Context& context, const Problem& p) {
  if (p.mods) return mma::modded(context, p);
  const bool turing = p.path == AttentionPath::PortableSm75;
  if (p.dtype == DType::Float16) {
    turing ? mma::turing_float16(context, p) : mma::ampere_float16(context, p);
  } else if (p.dtype == DType::BFloat16) {
    turing ? mma::turing_bfloat16(context, p) : mma::ampere_bfloat16(context, p);
  } else {
    turing ? mma::turing_float32(context, p) : mma::ampere_float32(context, p);
  }
}

}  // namespace

bool has_path(const gpu::Context& context, AttentionPath path) {
  if (path == AttentionPath::Sm90) return context.capability == 90;
  if (path == AttentionPath::PortableSm75) return context.capability >= 75;
  return (path == AttentionPath::PortableSm80 || path == AttentionPath::PortableSm86) &&
         context.capability >= 80;
}

bool needs_packed_keys(const AttentionProblem& p) {
  return takes_wgmma(p) && p.is_ragged() && !sm90::has_ragged_maps(p);
}

bool reads_pages(const AttentionProblem& p) {
  return takes_wgmma(p) && sm90::is_only_ragged(p) && sm90::reaches_pages(p, p.pages);
}

bool has_tall_tiles(const AttentionProblem& p) { return takes_wgmma(p); }

// Hopper's kernels take an approximate tanh, whose error the cap multiplies.
bool scores_as_decoding_does(const AttentionProblem& p) {
  constexpr float kHarmlessCap = 256;
  return !takes_wgmma(p) || p.softcap <= kHarmlessCap;
}

void forward(const gpu::Context& context, const AttentionForward& problem) {
  takes_wgmma(problem) ? sm90::forward(context, problem) : run_family(context, problem);
}

void backward(const gpu::Context& context, const AttentionBackward& problem) {
  takes_wgmma(problem) ? sm90::backward(context, problem) : run_family(context, problem);
}

}  // namespace ft::vendor
