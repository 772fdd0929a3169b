// Holds answers to JSON Schemas. A schema can take long to compile, so that work has its own thread.
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import * as ft from '../..';
import { messageOf } from '../checks';
import type { Tokenizer } from '../tokenizer';
import type { Question, Reply, Vocabulary } from './worker';

const TIME_LIMIT_SECONDS = 20;

/** One answer's progress through a schema. */
export interface Constraint {
  /** A bit for each token that may follow the answer's `tokens`. */
  allowedAfter(tokens: readonly number[]): Promise<Int32Array>;
  close(): void;
}

interface Asked {
  readonly question: Question;
  readonly settle: (reply: Reply) => void;
}

function vocabularyOf(tokenizer: Tokenizer, size: number): Vocabulary {
  const tokens = Array.from({ length: size }, (_, id) =>
    tokenizer.isSpecial(id) ? new Uint8Array() : tokenizer.bytesOf(id),
  );
  let end = 0;
  return {
    bytes: Buffer.concat(tokens),
    ends: Int32Array.from(tokens, ({ length }) => (end += length)),
  };
}

export class Grammars {
  readonly #vocabulary: Vocabulary;
  /** The thread is working on the first. */
  readonly #asked: Asked[] = [];
  #worker: Worker | undefined;
  #timer: NodeJS.Timeout | undefined;
  #answers = 0;

  constructor(tokenizer: Tokenizer, size: number) {
    this.#vocabulary = vocabularyOf(tokenizer, size);
  }

  /** `schema` is in JSON. One of `stopTokens` ends the answer, and only once its value is whole. */
  constrain(schema: string, stopTokens: readonly number[]): Constraint {
    const answer = this.#answers++;
    return {
      allowedAfter: async (tokens) => {
        const reply = await new Promise<Reply>((settle) =>
          this.#ask({ question: { answer, schema, stopTokens, tokens }, settle }),
        );
        if ('allowed' in reply) return reply.allowed;
        throw new ft.FlashtraceError('INVALID_ARGUMENT', `the JSON schema ${reply.fault}`);
      },
      close: () => this.#worker?.postMessage(answer),
    };
  }

  dispose(): void {
    for (const { settle } of this.#stop())
      settle({ fault: 'lost its engine, which was disposed of' });
  }

  #ask(asked: Asked): void {
    (this.#worker ??= this.#start()).postMessage(asked.question);
    if (this.#asked.push(asked) === 1) this.#watch();
  }

  #start(): Worker {
    // The program's own flags, such as --input-type, need not suit this file.
    const worker = new Worker(join(__dirname, 'worker.js'), {
      workerData: this.#vocabulary,
      execArgv: [],
    });
    worker.on('message', (reply: Reply) => {
      if (worker !== this.#worker) return;
      if ('fault' in reply && reply.isFatal) return this.#restart(reply.fault);
      this.#asked.shift()?.settle(reply);
      this.#watch();
    });
    worker.on('error', (error) => {
      if (worker === this.#worker) this.#restart(`could not be used: ${messageOf(error)}`);
    });
    worker.unref();
    return worker;
  }

  /**
   * Counts seconds one at a time, so that those in which this thread was too busy to take a reply do not
   * count. The timer also keeps the process alive until the reply comes.
   */
  #watch(seconds = 0): void {
    clearTimeout(this.#timer);
    if (this.#asked.length === 0) return;
    if (seconds === TIME_LIMIT_SECONDS) this.#restart(`took more than ${seconds} s to compile`);
    else this.#timer = setTimeout(() => this.#watch(seconds + 1), 1000);
  }

  /** Fails the questions on the schema in hand, and gives the others to a new thread. */
  #restart(fault: string): void {
    const unanswered = this.#stop();
    for (const asked of unanswered) {
      if (asked.question.schema === unanswered[0].question.schema) asked.settle({ fault });
      else this.#ask(asked);
    }
  }

  #stop(): Asked[] {
    void this.#worker?.terminate();
    this.#worker = undefined;
    clearTimeout(this.#timer);
    return this.#asked.splice(0);
  }
}
