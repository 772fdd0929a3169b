// What a training checkpoint's metadata says of it. docs/contributing/file-formats.md defines it.
import { isDevice, type Device } from '../../backend/device';
import { describe } from '../../backend/errors';
import { isPlainObject, KINDS } from '../../core/checks';
import { isRngState, type RngState } from '../../ops/random/generator';
import { badFile } from '../files';
import { type Metadata } from '../safetensors/entries';
import { parseObject } from '../safetensors/header';
import { isPartName, type Indices } from './parts';

export const VERSION = 2;
export const VERSION_KEY = 'flashtrace.checkpoint';
export const MANIFEST_KEY = 'flashtrace.manifest';
export const NO_CHECKPOINT = 'holds tensors, but is not a training checkpoint. Read it with load()';

function isIndices(value: unknown): value is Indices {
  const isTable = (table: unknown): boolean =>
    isPlainObject(table) && Object.values(table).every((index) => KINDS.size.test(index));
  return isPlainObject(value) && Object.values(value).every(isTable);
}

export interface Manifest {
  readonly version: number;
  readonly parts: string[];
  readonly indices: Indices;
  readonly devices: Device[];
  readonly rng: RngState;
  readonly data: unknown;
}

export function readManifest(path: string, metadata: Metadata): Manifest {
  if (!Object.hasOwn(metadata, VERSION_KEY)) throw badFile(path, NO_CHECKPOINT);
  const version = [1, VERSION].find((known) => String(known) === metadata[VERSION_KEY]);
  if (!version) {
    throw badFile(
      path,
      `is a checkpoint of format ${describe(metadata[VERSION_KEY])}, and this release reads formats up to ${VERSION}. Update flashtrace`,
    );
  }
  const {
    parts,
    indices = {},
    devices = [],
    rng,
    data = null,
  } = parseObject(path, 'a manifest', Buffer.from(metadata[MANIFEST_KEY] ?? ''));
  if (!Array.isArray(parts) || !parts.every(isPartName) || !isRngState(rng))
    throw badFile(
      path,
      `has a manifest whose parts or rng is not valid: ${describe({ parts, rng })}`,
    );
  if (!isIndices(indices) || !Array.isArray(devices) || !devices.every(isDevice))
    throw badFile(
      path,
      `has a manifest whose indices or devices are not valid: ${describe({ indices, devices })}`,
    );
  return { version, parts, indices, devices, rng, data };
}
