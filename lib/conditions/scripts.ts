// The text that a frame runs. A loader, `node -e` or a later edit makes that differ from its file.
import { createHash } from 'node:crypto';
import { readFileSync, statSync } from 'node:fs';
import { pathOf } from '../core/site';
import { originalOf, type Position } from '../core/source-map';
import { findScript, type Script } from './inspector';
import { Syntax } from './syntax';

export interface Parsed {
  readonly script: Script;
  readonly syntax: Syntax;
}

const LINE_END = /\r\n?|[\n\u2028\u2029]/g;

/** By V8's SHA-256 of the text, and the script's name. */
const parsed = new Map<string, Parsed | undefined>();

function fromFile(name: string, hash: string): Script | undefined {
  try {
    if (!statSync(pathOf(name)).isFile()) return undefined;
    const text = readFileSync(pathOf(name), 'utf8');
    const isSame = createHash('sha256').update(text).digest('hex') === hash;
    return isSame ? { name, text, startLine: 0, startColumn: 0 } : undefined;
  } catch {
    return undefined;
  }
}

export function scriptOf(frame: NodeJS.CallSite): Parsed | undefined {
  const [name, hash] = [frame.getScriptNameOrSourceURL() ?? '', frame.getScriptHash()];
  const key = hash + name;
  if (!parsed.has(key)) {
    const script = fromFile(name, hash) ?? findScript((found) => found.hash === hash);
    const syntax = script && Syntax.of(script.text);
    parsed.set(key, syntax && { script: { ...script, name }, syntax });
  }
  return parsed.get(key);
}

const byId = new Map<string, Script | undefined>();

export function scriptById(id: string): Script | undefined {
  if (!byId.has(id))
    byId.set(
      id,
      findScript(({ scriptId }) => scriptId === id),
    );
  return byId.get(id);
}

function lineStarts(text: string): number[] {
  return [0, ...Array.from(text.matchAll(LINE_END), (end) => end.index + end[0].length)];
}

/** From the inspector's line and column, which count from 0. */
export function offsetIn(script: Script, line: number, column: number): number {
  const within = line - script.startLine;
  return lineStarts(script.text)[within] + column - (within === 0 ? script.startColumn : 0);
}

/** Where the code at `offset` was written. */
export function positionIn({ name, text, startLine }: Script, offset: number): Position {
  const starts = lineStarts(text.slice(0, offset));
  const [line, column] = [startLine + starts.length, offset - starts[starts.length - 1] + 1];
  return originalOf({ file: pathOf(name) || '<anonymous>', line, column }, text);
}
