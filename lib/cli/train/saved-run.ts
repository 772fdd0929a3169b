// What `flashtrace train` keeps in a checkpoint's data. docs/contributing/file-formats.md defines it.
import { constants, existsSync, realpathSync } from 'node:fs';
import { access } from 'node:fs/promises';
import { dirname } from 'node:path';
import * as ft from '../..';
import { canonical, isDevice } from '../../backend/device';
import { isPlainObject, KINDS } from '../../core/checks';
import { accessing, badFile } from '../../io/files';
import { isSettings, pathFrom, type Flags, type Settings } from './flags';
import { isPrecision, type Precision } from './precision';

export interface SavedRun {
  readonly command: 'train';
  readonly settings: Settings;
  /** The steps taken. The batches come from the generator, so with it this is the data's position. */
  readonly step: number;
  readonly device: ft.Device;
  readonly dtype: Precision;
  /** A `file` of null is the package's own text. */
  readonly text: {
    readonly file: string | null;
    readonly sha256: string;
    readonly alphabet: string;
  };
}

function isSavedRun(data: unknown): data is SavedRun {
  if (!isPlainObject(data) || !isPlainObject(data.text)) return false;
  const { file, sha256, alphabet } = data.text;
  return (
    data.command === 'train' &&
    isSettings(data.settings) &&
    KINDS.size.test(data.step) &&
    isDevice(data.device) &&
    isPrecision(data.dtype) &&
    [file ?? '', sha256, alphabet].every((text) => KINDS.string.test(text))
  );
}

export async function readSavedRun(path: string): Promise<SavedRun> {
  const { data } = await ft.readCheckpoint(path, { device: 'meta' });
  if (isSavedRun(data)) return data;
  throw badFile(path, 'is a checkpoint, but not one that flashtrace train wrote');
}

/** Each device counts its own draws. Starting again from 0 on another would repeat the batches. */
export function moveGenerator(from: ft.Device, to: ft.Device): void {
  const { seed, offsets } = ft.getRngState();
  ft.setRngState({ seed, offsets: { ...offsets, [canonical(to)]: offsets[canonical(from)] ?? 0 } });
}

/** Before training, so that no run ends with nowhere to go, and none replaces another's file. */
export async function expectSavable({ save, resume }: Flags): Promise<void> {
  if (save === undefined) return;
  if (save.endsWith('.json'))
    throw badFile(save, 'would not be JSON. Give --save a name that ends in .safetensors');
  if (existsSync(save) && (resume === undefined || realpathSync(save) !== realpathSync(resume)))
    throw badFile(
      save,
      'exists already. Continue from it with --resume, or give --save another path',
    );
  await accessing(save, 'written', () => access(dirname(save), constants.W_OK));
}

/** Where a run with no --save goes when it is stopped. */
export function sparePath(step: number): string {
  for (let copy = 1; ; copy++) {
    const path = pathFrom(`flashtrace-step-${step}${copy > 1 ? `-${copy}` : ''}.safetensors`);
    if (!existsSync(path)) return path;
  }
}
