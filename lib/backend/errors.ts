import { inspect } from 'node:util';

/** What went wrong, for programs. Codes are stable; messages are not. */
export type ErrorCode =
  | 'INVALID_ARGUMENT'
  | 'SHAPE_MISMATCH'
  | 'DTYPE_MISMATCH'
  | 'DEVICE_MISMATCH'
  | 'INDEX_OUT_OF_RANGE'
  | 'DISPOSED'
  | 'AUTOGRAD'
  | 'GRAPH_BREAK'
  | 'TRACING'
  | 'OPCHECK'
  | 'NOT_CLOSE'
  | 'NOT_SUPPORTED'
  | 'BAD_FILE'
  | 'BAD_SOURCE'
  | 'MISSING_ADDON'
  | 'MISSING_LIBRARY'
  | 'NO_DEVICE'
  | 'OUT_OF_MEMORY'
  | 'DISTRIBUTED'
  | 'DEVICE_ERROR';

export class FlashtraceError extends Error {
  override readonly name = 'FlashtraceError';

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** Any value, short enough for a message. A tensor gives its dtype, shape and device. */
export function describe(value: unknown): string {
  const limits = { depth: 1, maxArrayLength: 9, maxStringLength: 60 };
  const text = inspect(value, {
    ...limits,
    breakLength: Infinity,
    compact: true,
    brief: true,
  } as object);
  return text.length > 200 ? `${text.slice(0, 200)}…` : text;
}

export function formatShape(shape: readonly number[]): string {
  return `[${shape.join(', ')}]`;
}

/** The one form of all argument errors: where, which argument, what was expected and what came. */
export function badArgument(
  where: string,
  name: string,
  expected: string,
  received: unknown,
  code: ErrorCode = 'INVALID_ARGUMENT',
): FlashtraceError {
  return new FlashtraceError(
    code,
    `${where}: ${name} must be ${expected}, but got ${describe(received)}`,
  );
}

const warned = new Set<string>();

/** Once in a process for each `topic`. */
export function warnOnce(topic: string, message: string): void {
  if (!warned.has(topic)) process.emitWarning(message, 'FlashtraceWarning');
  warned.add(topic);
}
