// What only V8 knows: the text of a script that is in no file, and what a function is made of.
// The session is within this thread, opens no port, and answers at once.
import type * as Inspector from 'node:inspector';
import { createRequire } from 'node:module';

type Ask = <T>(method: string, parameters?: object) => T;
type Properties = Inspector.Runtime.GetPropertiesReturnType;
type ParsedScript = Inspector.Debugger.ScriptParsedEventDataType;

export type Callable = (...args: never[]) => unknown;

export interface Script {
  readonly name: string;
  readonly text: string;
  /** What is added to its lines and to its first line's columns, as `vm` allows. */
  readonly startLine: number;
  readonly startColumn: number;
}

/** Bun's engine has neither V8's inspector nor its call sites. */
export const IS_V8 = !('bun' in process.versions);

function connect(): Inspector.Session {
  const { Session } = createRequire(__filename)('node:inspector') as typeof Inspector;
  const session = new Session();
  session.connect();
  return session;
}

/** Undefined where Node has no inspector, or its permission model denies it. */
function inspecting<T>(body: (ask: Ask, session: Inspector.Session) => T): T | undefined {
  if (!IS_V8 || !process.features.inspector || 'permission' in process) return undefined;
  const session = connect();
  const ask: Ask = <Reply>(method: string, parameters = {}) => {
    let reply: unknown;
    session.post(method, parameters, (_, result) => (reply = result));
    return (reply ?? {}) as Reply;
  };
  try {
    return body(ask, session);
  } finally {
    session.disconnect();
  }
}

let idleSession: Inspector.Session | undefined;

/** V8 drops the counts of block coverage when its last debugger leaves, so one that never pauses stays. */
function keepDebugger(): void {
  if (idleSession) return;
  idleSession = connect();
  idleSession.post('Debugger.enable');
  idleSession.post('Debugger.setSkipAllPauses', { skip: true });
}

export function findScript(test: (script: ParsedScript) => boolean): Script | undefined {
  return inspecting((ask, session) => {
    keepDebugger();
    let found: ParsedScript | undefined;
    session.on('Debugger.scriptParsed', ({ params }) => {
      if (test(params)) found = params;
    });
    ask('Debugger.enable');
    if (!found) return undefined;
    const { scriptId, url: name, startLine, startColumn } = found;
    const { scriptSource } = ask<{ scriptSource: string }>('Debugger.getScriptSource', {
      scriptId,
    });
    return { name, text: scriptSource, startLine, startColumn };
  });
}

export interface Internals {
  readonly location?: Required<Inspector.Debugger.Location>;
  /** The variables that it can see, innermost first, as objects. */
  readonly scopes: readonly object[];
  /** Of a bound function, or a proxy. */
  readonly target?: Callable;
  readonly boundThis?: unknown;
  readonly boundArgs?: readonly unknown[];
}

/** The protocol can name a value only through a global one. */
const GLOBAL_KEY = 'flashtrace.conditions';

export function internalsOf(fn: Callable): Internals {
  const box: { fn: Callable; found: Record<string, unknown> } = { fn, found: {} };
  inspecting((ask) => {
    const evaluate = (path: string): string | undefined =>
      ask<Partial<Inspector.Runtime.EvaluateReturnType>>('Runtime.evaluate', {
        expression: `globalThis[Symbol.for('${GLOBAL_KEY}')]?.${path}`,
      }).result?.objectId;
    Reflect.set(globalThis, Symbol.for(GLOBAL_KEY), box);
    const [objectId, found] = [evaluate('fn'), evaluate('found')];
    Reflect.deleteProperty(globalThis, Symbol.for(GLOBAL_KEY));
    const { internalProperties = [] } = ask<Properties>('Runtime.getProperties', {
      objectId,
      ownProperties: true,
    });
    for (const { name, value } of internalProperties) {
      ask('Runtime.callFunctionOn', {
        objectId: found,
        functionDeclaration: 'function (name, value) { this[name] = value; }',
        arguments: [{ value: name }, { objectId: value?.objectId, value: value?.value as unknown }],
      });
    }
  });
  const { found } = box;
  const scopes = (found['[[Scopes]]'] ?? []) as ArrayLike<{ object: object }>;
  return {
    location: found['[[FunctionLocation]]'] as Internals['location'],
    scopes: Array.from(scopes, ({ object }) => object),
    target: (found['[[TargetFunction]]'] ?? found['[[Target]]']) as Internals['target'],
    boundThis: found['[[BoundThis]]'],
    boundArgs: found['[[BoundArgs]]'] as Internals['boundArgs'],
  };
}
