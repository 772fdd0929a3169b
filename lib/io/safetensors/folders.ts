// A model's folder, which may come to hold both a whole file and an index.
import { existsSync, statSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { badFile, InputFile } from '../files';
import { type Metadata } from './entries';
import { readHeader } from './header';
import { isIndex, readIndex } from './shards';

const USUAL_NAMES = ['model.safetensors', 'model.safetensors.index.json'];

/** Copying a folder changes its files' times, so a file that is saved beside the other kind records its time here. */
const SAVED_KEY = 'flashtrace.saved';

/** 0 where it does not say. What is wrong with a file is for its load to report. */
function savedAt(path: string): Promise<number> {
  return InputFile.with(path, async (file) => {
    const { metadata } = await (isIndex(path) ? readIndex(file) : readHeader(file));
    return Number(metadata[SAVED_KEY]) || 0;
  }).catch(() => 0);
}

/** The metadata that marks a file as newer than the other kind in its folder. */
export async function precedenceOf(path: string, now: number): Promise<Metadata> {
  const at = USUAL_NAMES.indexOf(basename(path));
  const other = at >= 0 && join(dirname(path), USUAL_NAMES[1 - at]);
  if (!other || !existsSync(other)) return {};
  return { [SAVED_KEY]: String(Math.max(now, (await savedAt(other)) + 1)) };
}

/** The one that was saved last. */
export async function modelIn(folder: string): Promise<string> {
  const paths = USUAL_NAMES.map((name) => join(folder, name)).filter(existsSync);
  if (paths.length === 0)
    throw badFile(folder, `is a folder with neither ${USUAL_NAMES.join(' nor ')}`);
  if (paths.length === 1) return paths[0];

  const stated = await Promise.all(paths.map(savedAt));
  const changed = paths.map((path) => statSync(path).mtimeMs);
  const [byStatement, byTime] = [stated, changed].map(([whole, index]) => Math.sign(index - whole));
  // One that does not say may have been written since, by another program.
  const order = stated.every(Boolean) ? byStatement || byTime : byStatement + byTime;
  if (order !== 0) return paths[order > 0 ? 1 : 0];
  throw badFile(
    folder,
    `has both ${USUAL_NAMES.join(' and ')}, and it is not clear which is newer. Give the path of one, or remove the other`,
  );
}
