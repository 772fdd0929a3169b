import { FlashtraceError } from '../backend/errors';

/** Something that may or may not work here. */
export interface Finding {
  readonly name: string;
  readonly available: boolean;
  /** Why it is not available, and often the remedy. */
  readonly reason?: string;
}

/** The message of what `work` throws, or undefined. */
export function failureOf(work: () => unknown): string | undefined {
  try {
    work();
    return undefined;
  } catch (error) {
    if (error instanceof FlashtraceError) return error.message;
    throw error;
  }
}

export function finding(name: string, reason: string | undefined): Finding {
  return reason === undefined ? { name, available: true } : { name, available: false, reason };
}
