// The thread in which XGrammar works out which tokens a schema allows next.
import { on } from 'node:events';
import { readFileSync } from 'node:fs';
import { parentPort, workerData, type MessagePort } from 'node:worker_threads';
import { grammarOf, SchemaError } from './schema';

/** The tokens' bytes, one after another. A token that must never be drawn has none. */
export interface Vocabulary {
  readonly bytes: Uint8Array;
  readonly ends: Int32Array;
}

/** It says all that its reply depends on, so a new thread can take over from one that was stopped. */
export interface Question {
  readonly answer: number;
  readonly schema: string;
  readonly stopTokens: readonly number[];
  readonly tokens: readonly number[];
}

/** Each question gets one reply, in order. A message that is a number says that this answer has ended. */
export type Reply = { allowed: Int32Array } | { fault: string; isFatal?: boolean };

interface Handle {
  dispose(): void;
}

interface Matcher extends Handle {
  acceptToken(token: number): boolean;
  getNextTokenBitmask(): Promise<Int32Array>;
}

/** The part of `@mlc-ai/web-xgrammar` that is used. */
interface Library {
  TokenizerInfo: {
    createTokenizerInfo(
      tokens: Uint8Array[],
      type: 'raw',
      prependsSpace: boolean,
      size: number,
      stopTokens: number[],
    ): Promise<Handle>;
  };
  Grammar: { fromEBNF(text: string): Promise<Handle> };
  GrammarCompiler: {
    createGrammarCompiler(
      info: Handle,
      caches: boolean,
    ): Promise<{ compileGrammar(grammar: Handle): Promise<Handle> }>;
  };
  GrammarMatcher: {
    createGrammarMatcher(compiled: Handle, stopTokens: readonly number[]): Promise<Matcher>;
  };
}

const KEPT_GRAMMARS = 32;

/** The package is a CommonJS bundle that is declared an ES module, so Node loads it as neither. */
function loadLibrary(): Library {
  const [path, library] = [require.resolve('@mlc-ai/web-xgrammar'), {}];
  // eslint-disable-next-line @typescript-eslint/no-implied-eval
  const run = new Function(
    'exports',
    'module',
    'require',
    '__filename',
    readFileSync(path, 'utf8'),
  );
  run.call(undefined, library, {}, require, path);
  return library as Library;
}

async function work(port: MessagePort, { bytes, ends }: Vocabulary): Promise<void> {
  const messages = on(port, 'message') as AsyncIterable<[Question | number]>;
  const { TokenizerInfo, Grammar, GrammarCompiler, GrammarMatcher } = loadLibrary();
  const tokens = Array.from(ends, (end, i) => bytes.subarray(ends[i - 1] ?? 0, end));
  const info = await TokenizerInfo.createTokenizerInfo(tokens, 'raw', false, tokens.length, []);
  const compiler = await GrammarCompiler.createGrammarCompiler(info, false);
  /** The least recently used first. */
  const grammars = new Map<string, Handle>();
  const answers = new Map<number, { matcher: Matcher; length: number }>();

  async function compile(schema: string): Promise<Handle> {
    let compiled = grammars.get(schema);
    if (!compiled) {
      const grammar = await Grammar.fromEBNF(grammarOf(JSON.parse(schema)));
      compiled = await compiler.compileGrammar(grammar);
      grammar.dispose();
    }
    grammars.delete(schema);
    if (grammars.size === KEPT_GRAMMARS) {
      const [[oldest, handle]] = grammars;
      grammars.delete(oldest);
      handle.dispose();
    }
    grammars.set(schema, compiled);
    return compiled;
  }

  async function allowedAfter({
    answer,
    schema,
    stopTokens,
    tokens,
  }: Question): Promise<Int32Array> {
    const state = answers.get(answer) ?? {
      matcher: await GrammarMatcher.createGrammarMatcher(await compile(schema), stopTokens),
      length: 0,
    };
    answers.set(answer, state);
    for (; state.length < tokens.length; state.length++)
      if (!state.matcher.acceptToken(tokens[state.length]))
        throw new Error('XGrammar refused a token that it had allowed');
    const allowed = await state.matcher.getNextTokenBitmask();
    if (allowed.some((bits) => bits !== 0)) return allowed;
    throw new SchemaError("# allows no value that the model's tokens can spell");
  }

  for await (const [message] of messages) {
    if (typeof message === 'number') {
      answers.get(message)?.matcher.dispose();
      answers.delete(message);
      continue;
    }
    try {
      port.postMessage({ allowed: await allowedAfter(message) } satisfies Reply);
    } catch (error) {
      // After any other error, XGrammar's memory is not to be trusted.
      const isFatal = !(error instanceof SchemaError);
      const fault = `${isFatal ? 'could not be used:' : 'at'} ${(error as Error).message}`;
      port.postMessage({ fault, isFatal } satisfies Reply);
    }
  }
}

void work(parentPort as MessagePort, workerData as Vocabulary);
