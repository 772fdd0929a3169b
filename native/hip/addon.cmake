# What CMakeLists.txt needs to know of HIP. scripts/build.mjs names the compiler and the chips.
set(rocm ${CMAKE_HIP_COMPILER_ROCM_ROOT})
find_path(HIP_INCLUDE hip/hiprtc.h REQUIRED HINTS ${rocm}/include)
find_library(AMDHIP64_LIBRARY amdhip64 REQUIRED HINTS ${rocm}/lib)
include_directories(SYSTEM ${HIP_INCLUDE})
target_compile_definitions(${addon} PRIVATE __HIP_PLATFORM_AMD__)
# Node has already loaded the system's libstdc++, which may be older than this compiler's.
target_link_libraries(${addon} PRIVATE ${AMDHIP64_LIBRARY} -static-libstdc++)

# nvcc includes its own runtime's header unasked.
set(options -includehip/hip_runtime.h)
# HIP's __fmul_rn and __fadd_rn are plain operators, which by default may fuse across calls.
list(APPEND options -ffp-contract=on)
# Or a float's atomicAdd is a loop of exchanges. The instruction is safe in memory from hipMalloc.
list(APPEND options -munsafe-fp-atomics)
# Newer compilers default to a version that ROCm 6.2 cannot load.
list(APPEND options -mcode-object-version=5)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE HIP COMPILE_OPTIONS "${options}")
