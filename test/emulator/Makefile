# Builds a GPU addon from the product's own sources with the host's compiler, over the emulator.
# From the repository's root: make -f test/emulator/Makefile VENDOR=amd, or VENDOR=nvidia.
HERE := test/emulator
OUT := build-emulator/$(VENDOR)
EMULATOR := $(OUT)/libemulated-$(VENDOR).so
sources_in = $(shell find $(1) -name '*.cc' -o -name '*.cu')

ifeq ($(VENDOR),amd)
  CHIP := -DEMULATED_LANES=64 -DEMULATED_SHARED_KB=64 -D__HIP_PLATFORM_AMD__
  LANGUAGE := -D__HIPCC__ -D__HIP_DEVICE_COMPILE__ -include hip/hip_runtime.h
  OWN := $(call sources_in,native/hip)
  LIBRARY := $(call sources_in,$(HERE)/amd)
  ADDONS := $(OUT)/addon.node $(OUT)/faulty.node
else
  CHIP := -DEMULATED_LANES=32 -DEMULATED_SHARED_KB=163
  LANGUAGE := -D__CUDACC__ -D__CUDA_ARCH__=900 -include cuda_runtime.h
  OWN := $(filter-out %/mods.cu,$(call sources_in,native/cuda/mma native/cuda/decode native/cuda/skinny native/cuda/grouped)) \
    native/cuda/paths.cc $(HERE)/nvidia/absent.cc
  WITH_PTX := $(shell cd native && grep -lw asm cuda/*.cuh cuda/mma/*.cuh cuda/decode/*.cuh cuda/skinny/*.cuh)
  ADDONS := $(OUT)/addon.node
endif

SHARED := $(addprefix native/,$(shell grep -o '[a-z_/]*\.cc' native/sources.json))
objects_of = $(1:%=$(OUT)/%.o)
OBJECTS := $(call objects_of,$(SHARED) $(call sources_in,native/gpu) $(OWN))
REWRITTEN := $(addprefix $(OUT)/rewritten/,gpu/context.h $(WITH_PTX))

# One process loads both vendors' addons, whose variables must stay apart.
COMPILE := $(CXX) -std=c++17 -fPIC -fno-gnu-unique -mf16c -fno-strict-aliasing -fwrapv -w $(CHIP) \
  -I$(abspath $(HERE)) -I$(abspath $(HERE)/$(VENDOR))
# A GPU faults on a misaligned vector. The fibers' stacks are not the sanitizer's to watch.
SANITIZE := -fsanitize=address,alignment -fsanitize-undefined-trap-on-error \
  --param asan-stack=0
KERNELS := $(SANITIZE) -Og -fvisibility-inlines-hidden -x c++ $(LANGUAGE)
INCLUDES = -MMD -MP -I$(OUT)/rewritten -Inative
NODE_API := -DNAPI_CPP_EXCEPTIONS -DNAPI_VERSION=8 -Inode_modules/node-addon-api \
  -Inode_modules/node-api-headers/include
LINK_EMULATOR := -L$(abspath $(OUT)) -Wl,-rpath,$(abspath $(OUT)) -lemulated-$(VENDOR)

all: $(ADDONS)

$(OUT)/addon.node: $(OBJECTS) $(EMULATOR)
	$(CXX) -shared -Wl,-Bsymbolic $(OBJECTS) $(LINK_EMULATOR) -o $@

# Kernels that were compiled at run time have the emulator's headers in them.
$(EMULATOR): $(call objects_of,$(HERE)/workgroup.cc $(LIBRARY)) $(shell find $(HERE) -name '*.h')
	rm -rf $(OUT)/kernels
	$(CXX) -shared $(filter %.o,$^) -o $@

$(OUT)/rewritten/%: native/% $(HERE)/rewrite.mjs
	node $(HERE)/rewrite.mjs $< $@

$(OUT)/%.cu.o: %.cu | $(REWRITTEN)
	mkdir -p $(@D)
	$(COMPILE) $(KERNELS) $(INCLUDES) -c $< -o $@

$(OUT)/%.cc.o: %.cc | $(REWRITTEN)
	mkdir -p $(@D)
	$(COMPILE) $(HOST) $(NODE_API) $(INCLUDES) -c $< -o $@

$(OUT)/$(HERE)/workgroup.cc.o: HOST := -O2
$(OUT)/$(HERE)/amd/rocblas.cc.o: HOST := -O2 $(SANITIZE)
$(OUT)/$(HERE)/amd/compiler.cc.o: HOST := -DCOMPILE_KERNELS='"$(COMPILE) $(KERNELS)"' \
  -DLINK_EMULATOR='"$(LINK_EMULATOR)"'

# The planted fault: float16's trait takes an MFMA's result to lie as its A does, and not as its B.
FAULTY := $(OUT)/faulty/float16.o
$(OUT)/faulty/hip/mfma/trait.cuh: native/hip/mfma/trait.cuh
	mkdir -p $(@D)
	sed 's|mfma(b, a,|mfma(a, b,|' $< > $@
	! cmp -s $< $@

$(FAULTY): native/hip/mfma/float16.cu $(OUT)/faulty/hip/mfma/trait.cuh | $(REWRITTEN)
	$(COMPILE) $(KERNELS) -I$(OUT)/faulty $(INCLUDES) -c $< -o $@

$(OUT)/faulty.node: $(FAULTY) $(filter-out %/mfma/float16.cu.o,$(OBJECTS)) | $(EMULATOR)
	$(CXX) -shared -Wl,-Bsymbolic $^ $(LINK_EMULATOR) -o $@

.DELETE_ON_ERROR:
.SECONDARY:
-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
