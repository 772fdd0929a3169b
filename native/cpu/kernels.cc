// Every kernel, compiled once per instruction set into the namespace that FT_ISA names.
//
// Code that is included here must leave no out-of-line copy of anything outside that namespace (see
// context.h): no containers, strings or exceptions of its own. `nm -C` on the object shows a slip,
// as a weak symbol whose name lacks the namespace.
#include "cpu/kernels/attention_backward.h"
#include "cpu/kernels/attention_blocks.h"
#include "cpu/kernels/attention_forward.h"
#include "cpu/kernels/attention_weights.h"
#include "cpu/kernels/cache.h"
#include "cpu/kernels/cross_entropy.h"
#include "cpu/kernels/float8_blocks.h"
#include "cpu/kernels/interpreted.h"
#include "cpu/kernels/list_keys.h"
#include "cpu/kernels/lookup.h"
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/optimizer.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/quantized.h"
#include "cpu/kernels/random.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/rotary.h"
#include "cpu/kernels/sample.h"
#include "cpu/kernels/scan.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/top_k.h"

namespace ft::cpu::FT_ISA {

#define FT_PICK_OVERLOAD(type) run,
extern const KernelTable kKernels = {FT_KERNELS(FT_PICK_OVERLOAD) FT_CPU_KERNELS(FT_PICK_OVERLOAD)};
#undef FT_PICK_OVERLOAD

}  // namespace ft::cpu::FT_ISA
