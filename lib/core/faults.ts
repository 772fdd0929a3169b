// The functions of native/common/scalar.h whose int32 results can be wrong.

export const DIVISIONS: readonly string[] = ['floorDiv', 'truncDiv', 'remainder'];

/** Those that have a `fault_of`, which generated code must check. */
export const FALLIBLE_IN_INT32: ReadonlySet<string> = new Set([
  ...DIVISIONS,
  ...['neg', 'abs', 'add', 'sub', 'mul', 'pow', 'logicalAnd', 'logicalOr', 'drawn', 'unmarked'],
]);
