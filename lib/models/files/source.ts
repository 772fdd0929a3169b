// A model's folder, as Hugging Face lays it out, on the disk or on the Hub.
import { stat } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { badFile, expect, KINDS } from '../checks';
import { readIfThere } from './json';

export const TOKENIZER_FILES = [
  'tokenizer.json',
  'tokenizer_config.json',
  'special_tokens_map.json',
  'chat_template.jinja',
  'chat_template.json',
];

/** What goes with the weights into a saved folder. No other file is read, and none is ever run. */
export const COMPANION_FILES = [
  ...TOKENIZER_FILES,
  'generation_config.json',
  'modules.json',
  'sentence_bert_config.json',
  'config_sentence_transformers.json',
  '1_Pooling/config.json',
];

export interface SourceOptions {
  /** On the Hub: a branch, a tag or a commit. `'main'` by default. */
  revision?: string;
}

export interface Source {
  /** The name on the Hub, or the folder's full path. */
  readonly name: string;
  /** Makes sure that those of the files that the source has are on the disk, and gives their folder. */
  fetch(files: readonly string[]): Promise<string>;
}

const HUB_NAME = /^\w[\w.-]*(\/\w[\w.-]*)?$/;

export async function openSource(where: string, name: unknown, revision?: string): Promise<Source> {
  const given = expect(where, 'source', name, {
    ...KINDS.name,
    expected: 'a folder, or a name on the Hub',
  });
  const found = await stat(given).catch(() => undefined);
  if (found?.isDirectory())
    return { name: resolve(given), fetch: () => Promise.resolve(resolve(given)) };
  if (found) throw badFile(`${given} is a file. Give the model's folder`);
  if (!HUB_NAME.test(given) || /--|\.\./.test(given))
    throw badFile(`the folder ${given} does not exist`);
  const { openRepository } = await import('./hub.js');
  return { name: given, fetch: await openRepository(given, revision) };
}

export async function readFiles(
  source: Source,
  names: readonly string[],
): Promise<Map<string, Uint8Array>> {
  const folder = await source.fetch(names);
  const files = new Map<string, Uint8Array>();
  for (const name of names) {
    const bytes = await readIfThere(join(folder, name));
    if (bytes) files.set(name, bytes);
  }
  return files;
}
