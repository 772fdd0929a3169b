import { FlashtraceError, tensor, type ErrorCode } from 'flashtrace';

export const total: number = tensor(Float32Array.of(1, 2)).sum().item();
export const codeOf = (error: unknown): ErrorCode | undefined =>
  error instanceof FlashtraceError ? error.code : undefined;
