// A run's output folder: its checkpoint while it is unfinished, its losses, and the model.
import { access, constants, mkdir, readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import * as ft from '../..';
import { badFile, KINDS, messageOf, show, type Json } from '../checks';
import { formatJson, writeWhole } from '../files/json';
import type { Replicas } from './replicas';
import type { History } from './report';
import { plotOf } from './plot';

const CHECKPOINT = 'checkpoint.safetensors';

type Parts = Record<string, ft.Stateful>;

/** Only the parameters that learn, so that a checkpoint of LoRA is as small as its adapters. */
export function trainedPart(model: ft.nn.Module): ft.Stateful {
  const named = model.namedParameters().filter(([, { requiresGrad }]) => requiresGrad);
  return {
    stateDict: () =>
      Object.fromEntries(named.map(([name, parameter]) => [name, parameter.detach()])),
    loadStateDict: (state) => void model.loadStateDict(state, { strict: false }),
  };
}

export class RunFolder {
  private constructor(
    readonly path: string,
    /** Whether it holds a stopped run. */
    readonly resumes: boolean,
    private readonly replicas: Replicas,
  ) {}

  static async open(path: string, replicas: Replicas): Promise<RunFolder> {
    let names: string[];
    try {
      await mkdir(path, { recursive: true });
      await access(path, constants.W_OK);
      names = (await readdir(path)).filter((name) => !name.startsWith('.'));
    } catch (cause) {
      throw badFile(`${path} cannot be written: ${messageOf(cause)}`, cause);
    }
    if (names.length > 0 && !names.includes(CHECKPOINT))
      throw badFile(
        `${path} must be a new or empty folder, or that of a stopped run, but has ${show(names)}`,
      );
    const [resumes] = await replicas.any(names.length > 0);
    if (resumes && names.length === 0)
      throw badFile(
        `${path} has a checkpoint that rank ${replicas.rank} cannot see. The ranks must share the folder`,
      );
    return new RunFolder(path, resumes, replicas);
  }

  get #checkpoint(): string {
    return join(this.path, CHECKPOINT);
  }

  /** Refuses the checkpoint of a run with other `settings`. */
  async expectSameRun(settings: Json): Promise<void> {
    const { data } = await ft.readCheckpoint(this.#checkpoint, { device: 'meta' });
    if (
      !KINDS.object.test(data) ||
      data.command !== 'finetune' ||
      !KINDS.object.test(data.settings)
    )
      throw badFile(`${this.#checkpoint} is not a checkpoint of finetune`);
    for (const [name, value] of Object.entries(settings)) {
      const stored = data.settings[name];
      if (!isDeepStrictEqual(stored, value))
        throw badFile(
          `${this.path} has a stopped run whose ${name} was ${show(stored)}, and is now ${show(value)}. Go on with the same, or give another folder`,
        );
    }
  }

  async restore(parts: Parts): Promise<History> {
    const { data } = await ft.loadCheckpoint(this.#checkpoint, parts);
    return (data as { history: History }).history;
  }

  async saveCheckpoint(parts: Parts, history: History, settings: Json): Promise<void> {
    await ft.saveCheckpoint(this.#checkpoint, parts, {
      data: { command: 'finetune', settings, history },
    });
    await this.replicas.onFirst(() => this.saveLosses(history));
  }

  async saveLosses(history: History): Promise<void> {
    await writeWhole(join(this.path, 'losses.json'), formatJson(history));
    await writeWhole(join(this.path, 'losses.svg'), plotOf(history));
  }

  async removeCheckpoint(): Promise<void> {
    await rm(this.#checkpoint, { force: true });
  }
}
