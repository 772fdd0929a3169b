// The loop that steps all open sequences together, and lets others join between steps.
import { AsyncResource } from 'node:async_hooks';
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from '../..';
import { evaluating } from '../model';
import type { Runner, Sequence } from './runner';

export interface Task extends Sequence {
  /** Adds a token from these logits, and says whether the answer is whole. */
  accept(logits: Float32Array): boolean;
  fail(error: unknown): void;
}

/** The loop serves many callers, so it must not run within the `ft.scope` of the one that started it. */
const outside = new AsyncResource('flashtrace.Engine');

export class Scheduler {
  /** Oldest first. */
  readonly #tasks = new Set<Task>();
  #isRunning = false;
  steps = 0;

  constructor(
    private readonly model: ft.nn.Module,
    readonly runner: Runner,
    private readonly maxBatchSize: number,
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

  async #loop(): Promise<void> {
    for (await nextTurn(); this.#tasks.size > 0; await nextTurn()) {
      const batch: Task[] = [];
      for (const task of this.#tasks) if (batch.push(task) === this.maxBatchSize) break;
      await this.#step(batch).catch((error: unknown) => this.fail(error, batch));
    }
    this.#isRunning = false;
  }

  async #step(batch: readonly Task[]): Promise<void> {
    this.steps++;
    const results = await ft.scope(() =>
      Promise.all(
        evaluating(this.model, () => this.runner.step(batch)).map(
          async ({ sequences, logits }) => ({
            sequences,
            values: (await logits.data()) as Float32Array,
          }),
        ),
      ),
    );
    for (const { sequences, values } of results) {
      const width = values.length / sequences.length;
      sequences.forEach((task, row) => {
        try {
          if (this.#tasks.has(task) && task.accept(values.subarray(row * width, (row + 1) * width)))
            this.remove(task);
        } catch (error) {
          this.fail(error, [task]);
        }
      });
    }
  }
}
