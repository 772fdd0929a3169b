// The warpgroup's matrix instruction: d[64, N] (+)= a[64, K] * b[K, N], for each N in use.
// K is 32 bytes: 16 elements, or 32 of float8.
// Inline PTX has no operand arrays, so the register lists are spelled out here and nowhere else.
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace ft::sm90 {

// `a` is a shared-memory descriptor or four registers; `b` is a descriptor. An operand in shared
// memory is "across" when its contiguous dim is M or N rather than the summed one. Float8 never is.
template <class T, int kN>
struct Wgmma;

// clang-format off
#define FT_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FT_REGISTERS_32 FT_REGISTERS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FT_REGISTERS_48 FT_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FT_REGISTERS_64 FT_REGISTERS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FT_REGISTERS_80 FT_REGISTERS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FT_REGISTERS_96 FT_REGISTERS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FT_REGISTERS_112 FT_REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FT_REGISTERS_128 FT_REGISTERS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FT_REGISTERS_144 FT_REGISTERS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FT_REGISTERS_160 FT_REGISTERS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FT_REGISTERS_176 FT_REGISTERS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FT_REGISTERS_192 FT_REGISTERS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FT_REGISTERS_208 FT_REGISTERS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FT_REGISTERS_224 FT_REGISTERS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FT_REGISTERS_240 FT_REGISTERS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FT_REGISTERS_256 FT_REGISTERS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define FT_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                    "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FT_FLOATS_16 FT_EIGHT(0)
#define FT_FLOATS_32 FT_FLOATS_16, FT_EIGHT(8)
#define FT_FLOATS_48 FT_FLOATS_32, FT_EIGHT(16)
#define FT_FLOATS_64 FT_FLOATS_48, FT_EIGHT(24)
#define FT_FLOATS_80 FT_FLOATS_64, FT_EIGHT(32)
#define FT_FLOATS_96 FT_FLOATS_80, FT_EIGHT(40)
#define FT_FLOATS_112 FT_FLOATS_96, FT_EIGHT(48)
#define FT_FLOATS_128 FT_FLOATS_112, FT_EIGHT(56)
#define FT_FLOATS_144 FT_FLOATS_128, FT_EIGHT(64)
#define FT_FLOATS_160 FT_FLOATS_144, FT_EIGHT(72)
#define FT_FLOATS_176 FT_FLOATS_160, FT_EIGHT(80)
#define FT_FLOATS_192 FT_FLOATS_176, FT_EIGHT(88)
#define FT_FLOATS_208 FT_FLOATS_192, FT_EIGHT(96)
#define FT_FLOATS_224 FT_FLOATS_208, FT_EIGHT(104)
#define FT_FLOATS_240 FT_FLOATS_224, FT_EIGHT(112)
#define FT_FLOATS_256 FT_FLOATS_240, FT_EIGHT(120)

#define FT_OPENING(types, N, add) \
  "{.reg .pred add; setp.ne.b32 add, %" #add ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #N types " {" FT_REGISTERS_##N "}, "

#define FT_ACROSS(i) ", %" #i
#define FT_NEVER_ACROSS(i) ""

// i0 to i6 number the operands that follow the N / 2 accumulators.
#define FT_WGMMA_OF(T, types, across, N, i0, i1, i2, i3, i4, i5, i6) \
  template <> \
  struct Wgmma<T, N> { \
    template <bool kAcrossA, bool kAcrossB> \
    static FT_DEVICE void issue(float (&d)[N / 2], uint64_t a, uint64_t b, bool add) { \
      asm volatile(FT_OPENING(types, N, i0) "%" #i1 ", %" #i2 ", add, 1, 1" \
                   across(i3) across(i4) ";}" \
                   : FT_FLOATS_##N \
                   : "r"(int(add)), "l"(a), "l"(b), "n"(int(kAcrossA)), "n"(int(kAcrossB))); \
    } \
    template <bool kAcrossB> \
    static FT_DEVICE void issue(float (&d)[N / 2], const uint32_t* a, uint64_t b, bool add) { \
      asm volatile(FT_OPENING(types, N, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 \
                   ", add, 1, 1" across(i6) ";}" \
                   : FT_FLOATS_##N \
                   : "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), \
                     "n"(int(kAcrossB))); \
    } \
  };

#define FT_WGMMA(...) \
  FT_WGMMA_OF(gpu::Float16, "k16.f32.f16.f16", FT_ACROSS, __VA_ARGS__) \
  FT_WGMMA_OF(gpu::BFloat16, "k16.f32.bf16.bf16", FT_ACROSS, __VA_ARGS__) \
  FT_WGMMA_OF(Float8, "k32.f32.e4m3.e4m3", FT_NEVER_ACROSS, __VA_ARGS__)

FT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Orders earlier register accesses before the instructions that follow.
FT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillRunning>
FT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

}  // namespace ft::sm90
