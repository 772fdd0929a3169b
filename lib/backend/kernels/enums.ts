// The enums that TypeScript and C++ share. `npm run generate` writes native/common/enums.h from them.

export const ENUMS = {
  DType: ['float32', 'float16', 'bfloat16', 'int32', 'bool', 'float8_e4m3', 'uint8', 'int8'],
  /** What a program does to one of its buffers. */
  Access: ['read', 'overwrite', 'update'],
  ReduceKind: ['sum', 'max', 'min', 'argmax'],
  RandomKind: ['uniform', 'normal', 'integer'],
  Activation: ['none', 'relu', 'geluTanh'],
  CollectiveKind: ['allReduce', 'allGather', 'reduceScatter', 'allToAll', 'sendRecv', 'wait'],
  ParameterKind: [
    ...(['pointer', 'widePointer', 'bool', 'int32', 'int64', 'float32', 'float64'] as const),
    ...(['faultRecord', 'tensorMap'] as const),
  ],
  /** lib/ir/expr.ts says what each does. */
  StepKind: [
    ...(['coordinate', 'constant', 'apply', 'convert', 'round', 'check', 'read'] as const),
    ...(['write', 'load', 'store', 'update', 'variable', 'assign', 'loop', 'end'] as const),
    ...(['literal', 'input', 'lookup'] as const),
  ],
  /** lib/attention/paths.ts says which chips each is for. */
  AttentionPath: [
    ...(['cpu', 'sm90', 'portable-sm80', 'portable-sm86', 'portable-sm75'] as const),
    'portable-mfma',
  ],
  /** What a mask mod leaves of a block of scores. */
  BlockKind: ['empty', 'partial', 'full'],
  ModInput: [
    ...(['score', 'sequence', 'head', 'query', 'key'] as const),
    // Where a packed sequence starts in the tensors, and key - query on its diagonal.
    ...(['firstQuery', 'firstKey', 'diagonal'] as const),
  ],
} as const;

export type Enum<Name extends keyof typeof ENUMS> = (typeof ENUMS)[Name][number];
