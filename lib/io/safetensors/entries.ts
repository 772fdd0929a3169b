// What a safetensors header says, once it has been parsed.
import type { Shape } from '../../backend/view';

export type Metadata = Readonly<Record<string, string>>;

export interface Entry {
  readonly name: string;
  /** Such as `F32`. */
  readonly code: string;
  readonly shape: Shape;
  /** In bytes, from the end of the header. */
  readonly begin: number;
  readonly end: number;
  /** Whether it is in a format that holds just one tensor, with no name. */
  readonly isOnly?: boolean;
}

export interface Header {
  readonly entries: readonly Entry[];
  readonly metadata: Metadata;
  readonly dataStart: number;
  /** By each tensor's name. Empty where the file has none, or is not to be verified. */
  readonly checksums: ReadonlyMap<string, string>;
}
