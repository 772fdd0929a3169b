import { randomUUID } from 'node:crypto';
import { mkdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { dirname } from 'node:path';
import { badFile, expect, KINDS, messageOf, type Json } from '../checks';

export function decodeText(file: string, bytes: Uint8Array): string {
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes);
  } catch (cause) {
    throw badFile(`${file} is not UTF-8 text`, cause);
  }
}

export function parseJson(file: string, bytes: Uint8Array): unknown {
  const text = decodeText(file, bytes);
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw badFile(`${file} is not JSON: ${messageOf(cause)}`, cause);
  }
}

export const parseObject = (file: string, bytes: Uint8Array): Json =>
  expect(file, 'its contents', parseJson(file, bytes), KINDS.object, 'BAD_FILE');

/** Gives undefined for a file that does not exist. */
export async function readIfThere(path: string): Promise<Uint8Array | undefined> {
  return readFile(path).catch((cause: NodeJS.ErrnoException) => {
    if (cause.code === 'ENOENT') return undefined;
    throw badFile(`${path} cannot be read: ${cause.message}`, cause);
  });
}

export async function readObject(path: string): Promise<Json> {
  const bytes = await readIfThere(path);
  if (!bytes) throw badFile(`${path} does not exist`);
  return parseObject(path, bytes);
}

/** A killed write leaves the old file whole. */
export async function writeWhole(
  path: string,
  contents: string | Uint8Array | AsyncIterable<Uint8Array>,
): Promise<void> {
  const draft = `${path}.${randomUUID()}.tmp`;
  try {
    await mkdir(dirname(path), { recursive: true });
    await writeFile(draft, contents);
    await rename(draft, path);
  } catch (cause) {
    await rm(draft, { force: true }).catch(() => undefined);
    throw badFile(`${path} cannot be written: ${messageOf(cause)}`, cause);
  }
}

export const formatJson = (value: unknown): string => `${JSON.stringify(value, null, 2)}\n`;

const WHOLE_FLOAT =
  /^( *"\w*(?:theta|base_freq|factor|mscale|mscale_all_dim|beta_fast|beta_slow|softcapping|drop\w*|eps|epsilon|range|coef|noise|swiglu_\w+|temperature|penalty|_p|cutoff)": -?\d+)(,?)$/gm;

/** JavaScript writes 30.0 as 30, and `transformers` refuses an integer for a setting that is a float. */
export const formatSettings = (values: Json): string =>
  formatJson(values).replace(WHOLE_FLOAT, '$1.0$2');
