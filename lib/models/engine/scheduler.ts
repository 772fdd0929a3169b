// The loop that steps all open sequences together, and lets others join between steps.
import { AsyncResource } from 'node:async_hooks';
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import * as ft from '../..';
import { evaluating, type PretrainedModel } from '../model';
import type { Runner } from './runner';
import { readCandidates, Sampler, type Candidate, type Row } from './sampling';

export interface Task extends Row {
  /** How many more tokens it may have. */
  readonly room: number;
  /** Set while it is worked out which tokens are `allowed` next. */
  readonly waiting?: Promise<void>;
  /** Adds the first of these tokens, and says whether the answer is whole. */
  accept(candidates: readonly Candidate[]): boolean;
  fail(error: unknown): void;
}

/** A step that the device has been given. */
interface Queued {
  readonly rows: ReadonlyMap<Task, number>;
  readonly candidates: Promise<Candidate[][]>;
}

/** How long a step waits for its tasks' allowed tokens, before it goes on without those tasks. */
const MASK_WAIT_MILLISECONDS = 3;

/** What a caller does with a token, such as writing it to a socket, runs in the turn that gives it. */
const ANSWERS_IN_A_TURN = 32;

/** The loop serves many callers, so it must not run within the `ft.scope` of the one that started it. */
const outside = new AsyncResource('flashtrace.Engine');

export class Scheduler {
  /** Oldest first. */
  readonly #tasks = new Set<Task>();
  readonly #sampler = new Sampler();
  #isRunning = false;
  steps = 0;

  constructor(
    private readonly model: PretrainedModel,
    readonly runner: Runner,
    private readonly maxBatchSize: number,
    /** Whether a step is queued before the last one's tokens are read. */
    private readonly overlaps: boolean,
  ) {}

  get size(): number {
    return this.#tasks.size;
  }

  add(task: Task): void {
    this.#tasks.add(task);
    if (this.#isRunning) return;
    this.#isRunning = true;
    void outside.runInAsyncScope(() => this.#loop());
  }

  remove(task: Task): void {
    this.#tasks.delete(task);
    this.runner.release(task);
  }

  fail(error: unknown, tasks = [...this.#tasks]): void {
    for (const task of tasks) {
      this.remove(task);
      task.fail(error);
    }
  }

  /** Frees the memory that steps keep. */
  dispose(): void {
    this.runner.dispose();
    this.#sampler.dispose();
  }

  async #loop(): Promise<void> {
    let unread: Queued | undefined;
    for (await nextTurn(); this.#tasks.size > 0 || unread; await nextTurn()) {
      const waits = this.#batch().flatMap(({ waiting }) => waiting ?? []);
      if (waits.length > 0) await Promise.race([Promise.all(waits), sleep(MASK_WAIT_MILLISECONDS)]);
      const batch = this.#batch();
      try {
        const next = await this.#queue(batch, unread);
        await this.#read(unread);
        unread = next;
        // What a schema allows next depends on the last token, so the host needs that now.
        if (this.overlaps && !batch.some(({ allowed }) => allowed)) continue;
        await this.#read(unread);
        unread = undefined;
      } catch (error) {
        // A step that failed may have left anything in the cache.
        this.fail(error, batch);
        this.dispose();
        unread = undefined;
      }
    }
    this.#isRunning = false;
  }

  #batch(): Task[] {
    const batch: Task[] = [];
    for (const task of this.#tasks) if (batch.push(task) === this.maxBatchSize) break;
    return batch;
  }

  async #queue(sequences: readonly Task[], unread?: Queued): Promise<Queued | undefined> {
    const paused = new Set(
      sequences.filter(
        (task) => task.waiting !== undefined || (task.room === 1 && unread?.rows.has(task)),
      ),
    );
    if (paused.size === sequences.length) return undefined;
    this.steps++;
    let tasks: readonly Task[] = [];
    const step = (): ft.Tensor | undefined => {
      const drawn = this.#sampler.drawnFor(sequences.length, this.model.device);
      const result = this.runner.step({ sequences, paused, unread: unread?.rows, drawn });
      tasks = result?.sequences ?? [];
      return result && this.#sampler.sample(result.logits, tasks, drawn, unread?.rows);
    };
    const summary = await ft.inBackground(() => ft.scope(() => evaluating(this.model, step)));
    if (!summary) return undefined;
    const candidates = readCandidates(summary);
    // It may fail before it is awaited, or after an earlier step has.
    candidates.catch(() => undefined);
    return { candidates, rows: new Map(tasks.map((task, row) => [task, row])) };
  }

  /** A task that has ended since the step was queued gets nothing from it. */
  async #read(step?: Queued): Promise<void> {
    if (!step) return;
    const candidates = await step.candidates;
    for (const [task, row] of step.rows) {
      if (row % ANSWERS_IN_A_TURN === ANSWERS_IN_A_TURN - 1) await nextTurn();
      try {
        if (this.#tasks.has(task) && task.accept(candidates[row])) this.remove(task);
      } catch (error) {
        this.fail(error, [task]);
      }
    }
  }
}
