// Written by `npm run generate` from lib/backend/kernels/enums.ts. Do not edit it.
// clang-format off
#pragma once

#include "common/portable.h"

namespace ft {

template <class Enum> struct Choices;

enum class DType : int32_t { Float32, Float16, BFloat16, Int32, Bool, Float8, UInt8, Int8 };
template <> struct Choices<DType> { static constexpr int kCount = 8; };

enum class Access : int32_t { Read, Overwrite, Update };
template <> struct Choices<Access> { static constexpr int kCount = 3; };

enum class ReduceKind : int32_t { Sum, Max, Min, ArgMax };
template <> struct Choices<ReduceKind> { static constexpr int kCount = 4; };

enum class RandomKind : int32_t { Uniform, Normal, Integer };
template <> struct Choices<RandomKind> { static constexpr int kCount = 3; };

enum class Activation : int32_t { None, Relu, GeluTanh };
template <> struct Choices<Activation> { static constexpr int kCount = 3; };

enum class CollectiveKind : int32_t { AllReduce, AllGather, ReduceScatter, AllToAll, SendRecv, Wait };
template <> struct Choices<CollectiveKind> { static constexpr int kCount = 6; };

enum class ParameterKind : int32_t { Pointer, WidePointer, Bool, Int32, Int64, Float32, Float64, FaultRecord, TensorMap };
template <> struct Choices<ParameterKind> { static constexpr int kCount = 9; };

enum class StepKind : int32_t { Coordinate, Constant, Apply, Convert, Round, Check, Read, Write, Load, Store, Update, Variable, Assign, Loop, End, Literal, Input, Lookup };
template <> struct Choices<StepKind> { static constexpr int kCount = 18; };

enum class AttentionPath : int32_t { Cpu, Sm90, PortableSm80, PortableSm86, PortableSm75, PortableMfma };
template <> struct Choices<AttentionPath> { static constexpr int kCount = 6; };

enum class BlockKind : int32_t { Empty, Partial, Full };
template <> struct Choices<BlockKind> { static constexpr int kCount = 3; };

enum class ModInput : int32_t { Score, Sequence, Head, Query, Key, FirstQuery, FirstKey, Diagonal };
template <> struct Choices<ModInput> { static constexpr int kCount = 8; };

}  // namespace ft
