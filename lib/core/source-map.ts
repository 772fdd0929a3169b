// Node reads source maps only under --enable-source-maps, and then a stack already names the sources.
import { readFileSync } from 'node:fs';
import { SourceMap, type SourceMapPayload } from 'node:module';
import { fileURLToPath, pathToFileURL } from 'node:url';

/** Lines and columns count from 1. */
export interface Position {
  readonly file: string;
  readonly line: number;
  readonly column: number;
}

interface FoundMap {
  readonly map: SourceMap;
  /** What its sources are relative to. */
  readonly base: URL;
}

const maps = new Map<string, FoundMap | undefined>();

function readMap(file: string, code?: string): FoundMap | undefined {
  try {
    const comments = (code ?? readFileSync(file, 'utf8')).matchAll(
      /^\/\/# sourceMappingURL=(\S+)\s*$/gm,
    );
    const address = [...comments].at(-1)?.[1];
    if (!address) return undefined;
    const inline = /^data:[^,]*;base64,(.*)/.exec(address)?.[1];
    const home = new URL(inline ? '' : address, pathToFileURL(file));
    const text = inline ? Buffer.from(inline, 'base64') : readFileSync(home);
    const payload = JSON.parse(text.toString()) as SourceMapPayload;
    const root = payload.sourceRoot ? payload.sourceRoot.replace(/\/?$/, '/') : '';
    return { map: new SourceMap(payload), base: new URL(root, home) };
  } catch {
    // Code that has no file, or whose map is lost or damaged, still has the line that ran.
    return undefined;
  }
}

/**
 * Where the code at `position` was written. Without a map, that is `position` itself. `code` is the
 * text that runs, which under a loader is not the file's.
 */
export function originalOf(position: Position, code?: string): Position {
  const { file, line, column } = position;
  if (!maps.has(file)) maps.set(file, readMap(file));
  const found = code === undefined ? maps.get(file) : readMap(file, code);
  const entry = found?.map.findEntry(line - 1, column - 1);
  if (!found || !entry || !('originalSource' in entry) || !entry.originalSource) return position;
  const source = new URL(entry.originalSource, found.base);
  return {
    file: source.protocol === 'file:' ? fileURLToPath(source) : source.href,
    line: entry.originalLine + 1,
    column: entry.originalColumn + 1,
  };
}
