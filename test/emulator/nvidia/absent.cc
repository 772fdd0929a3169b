// What the 32-lane emulator leaves out: NVIDIA's libraries, and Hopper's own kernels.
#include "common/compiler.h"
#include "common/libraries.h"
#include "cuda/decode/chips.h"
#include "cuda/grouped/chips.h"
#include "cuda/mma/families.h"
#include "cuda/sm90/attention.h"
#include "gpu/blas.h"
#include "gpu/modules.h"

namespace ft {
namespace {

[[noreturn]] void lack(const char* what) {
  throw Error("MISSING_LIBRARY", "the emulator has no ", what);
}

}  // namespace

int count_devices() { return 1; }

void open_products_library() { lack("cuBLASLt"); }
std::string compiler_version() { lack("NVRTC"); }
std::string compile_code(const std::vector<SourceFile>&, const std::string&) { lack("NVRTC"); }

namespace gpu {

struct Blas::State {};
Blas::Blas() = default;
Blas::~Blas() = default;
void Blas::multiply(const Context&, const FusedMatmul&) { lack("cuBLASLt"); }

Modules::~Modules() = default;
std::vector<LoadedKernel> Modules::load(const std::string&, const std::vector<std::string>&) {
  lack("NVRTC");
}
void Modules::launch(const Context&, const Generated&, const void*, Start) { lack("NVRTC"); }
bool start_early(const Context&, const void*, const Grid&, const void**) { return false; }
void reserve_shared(const Context&, const void*, size_t bytes) {
  if (bytes > emulator::chip_shared_bytes())
    throw Error("DEVICE_ERROR", "a block asks for more shared memory than the chip has");
}

}  // namespace gpu

void sm90::plain_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::plain_backward(const gpu::Context&, const AttentionBackward&) { lack("wgmma"); }
void sm90::float8_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::dropout_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::dropout_backward(const gpu::Context&, const AttentionBackward&) { lack("wgmma"); }
bool sm90::streams_bias(const AttentionProblem&) { lack("wgmma"); }
void sm90::bias_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::bias_backward(const gpu::Context&, const AttentionBackward&) { lack("wgmma"); }
void sm90::ragged_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::general_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::general_backward(const gpu::Context&, const AttentionBackward&) { lack("wgmma"); }
void sm90::wide_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::modded_forward(const gpu::Context&, const AttentionForward&) { lack("wgmma"); }
void sm90::modded_backward(const gpu::Context&, const AttentionBackward&) { lack("wgmma"); }

// Unlike attention, this has no option that picks another path.
void grouped::on_hopper(const gpu::Context& context, const Problem& p) { on_ampere(context, p); }

void mma::modded(const gpu::Context&, const AttentionForward&) { lack("NVRTC"); }
void mma::modded(const gpu::Context&, const AttentionBackward&) { lack("NVRTC"); }
void portable::decoding::launch_modded(const gpu::Context&, const AttentionForward&) {
  lack("NVRTC");
}

}  // namespace ft
