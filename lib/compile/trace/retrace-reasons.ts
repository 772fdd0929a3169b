// Why a call needed a new recording, in words, and the warning when that keeps happening.
import { describe, formatShape } from '../../backend/errors';
import type { View } from '../../backend/view';
import { describeSharding } from '../../backend/world/mesh';
import { isPlainObject } from '../../core/checks';
import { describeLeaf } from '../../core/dispatch/arguments';
import { autocastName, mode } from '../../core/mode';
import { Tensor } from '../../core/tensor';
import { changed, textOf } from '../graph/text';
import { MAX_RECORDINGS } from './recordings';
import type { Divergence } from './tracer';

const MAX_REASONS = 32;
const MAX_DROPPED = 4096;
const MAX_ARGUMENTS = 256;
/** So many traces of one kind, or of what had been traced and dropped, are worth a warning. */
const MANY = 8;

/** Readable values by name, such as `[2, 3]` for `args[0].shape`. */
type Facts = ReadonlyMap<string, string>;

/** What a call brought that its ops are likely to depend on. */
export interface CallFacts {
  /** Its tensors' layouts, and the settings that it ran under. */
  readonly layouts: Facts;
  /** Its other arguments. */
  readonly values: Facts;
  readonly shapes: string;
}

export function factsOf(args: readonly unknown[], settings: Map<string, unknown>): CallFacts {
  const [layouts, values] = [new Map<string, string>(), new Map<string, string>()];
  const shapes: string[] = [];
  const queue = args
    .slice(0, MAX_ARGUMENTS)
    .map((arg, i): [string, unknown] => [`args[${i}]`, arg]);
  for (const [name, value] of queue) {
    if (value instanceof Tensor) {
      shapes.push(formatShape(value.shape));
      layouts
        .set(`${name}.shape`, formatShape(value.shape))
        .set(`${name}.strides`, formatShape(value.strides))
        .set(`${name}.dtype`, value.dtype)
        .set(`${name}.device`, value.device + describeSharding(value.sharding))
        .set(`${name}.requiresGrad`, String(value.requiresGrad));
    } else if (Array.isArray(value)) {
      value.slice(0, MAX_ARGUMENTS - queue.length).forEach((item, i) => {
        queue.push([`${name}[${i}]`, item]);
      });
    } else if (isPlainObject(value)) {
      for (const field of Object.keys(value).slice(0, MAX_ARGUMENTS - queue.length))
        queue.push([`${name}.${field}`, Object.getOwnPropertyDescriptor(value, field)?.value]);
    } else if (Object(value) !== value) values.set(name, describeLeaf(value).slice(0, 80));
  }
  layouts
    .set('grad mode', mode.grad ? 'on' : 'off')
    .set('autocast', autocastName())
    .set('setDeterministic', String(mode.deterministic))
    .set('setBatchInvariant', String(mode.batchInvariant));
  for (const [name, value] of settings) layouts.set(name, describe(value));
  return { layouts, values, shapes: shapes.join() };
}

/** Of the facts that both have. */
function differences(before: Facts, now: Facts): string[] {
  const differs = (name: string): boolean => before.has(name) && before.get(name) !== now.get(name);
  return [...now]
    .filter(([name]) => differs(name))
    .filter(([name]) => !(name.endsWith('.strides') && differs(name.replace(/strides$/, 'shape'))))
    .map(([name, value]) => changed(name, before.get(name) as string, value))
    .slice(0, 3);
}

function describeView({ storage, dtype, shape, strides, offset }: View): string {
  return `tensor ${storage.slot} as ${dtype} ${formatShape(shape)} on ${storage.device} (strides ${formatShape(strides)}, offset ${offset})`;
}

function describeDivergence({ expected, found }: Divergence): string {
  const [before, now] = [expected, found].map((entry) =>
    entry ? `${entry.node.op.name} at ${entry.line}` : 'the end of a graph',
  );
  if (!expected && !found) return 'more of its numbers have become inputs';
  if (!expected || expected.node.op !== found?.node.op)
    return `it now reaches ${now}, and not ${before}`;
  const [old, current] = [expected, found].map(({ node }) => ({ ...node.args, result: node.out }));
  for (const name of Object.keys({ ...old, ...current })) {
    const [was, is] = [old, current].map((values: Record<string, unknown>) =>
      textOf(values[name], describeView),
    );
    if (was !== is) return `in ${now}, ${changed(name, was, is)}`;
  }
  return `the arguments of ${now} have changed`;
}

export class RetraceReasons {
  /** The latest. */
  readonly list: string[] = [];
  /** Of the latest traces, oldest first. */
  readonly calls: CallFacts[] = [];
  /** The digests of the recordings that have been evicted. */
  private readonly dropped = new Set<string>();
  private repeats = 0;
  private warned = false;

  constructor(
    private readonly name: string,
    private readonly dynamic: boolean,
  ) {}

  noteDropped(digest: string): void {
    if (this.dropped.add(digest).size > MAX_DROPPED) this.dropped.delete([...this.dropped][0]);
  }

  /** Notes a call that built graphs for the recordings with these digests. */
  noteTrace(
    facts: CallFacts,
    divergence: Divergence | undefined,
    digests: readonly string[],
  ): void {
    const alike = this.calls.filter(({ shapes }) => shapes === facts.shapes);
    const nearest = alike.at(-1) ?? this.calls.at(-1);
    if (this.calls.push(facts) > MAX_RECORDINGS) this.calls.shift();
    if (!nearest || !divergence) return;
    const wasDropped = digests.filter((digest) => this.dropped.delete(digest)).length > 0;
    const reason = wasDropped
      ? `its trace had been dropped, since only the last ${MAX_RECORDINGS} are kept`
      : differences(nearest.layouts, facts.layouts).join('; ') ||
        [...differences(nearest.values, facts.values), describeDivergence(divergence)].join('; ');
    if (this.list.push(reason) > MAX_REASONS) this.list.shift();

    if (wasDropped && ++this.repeats >= MANY) this.warn('Pad the inputs to fewer shapes');
    else if (alike.length + 1 >= MANY)
      this.warn('Keep its ops and options the same. A mod can read what changes from a tensor');
    else if (!this.dynamic && this.calls.length >= MANY)
      this.warn('Without dynamic: false, new sizes share their code');
  }

  private warn(remedy: string): void {
    if (this.warned) return;
    this.warned = true;
    process.emitWarning(
      `${this.name} keeps being traced again, this time because ${this.list.at(-1)}. ${remedy}. Its retraceReasons has the other reasons`,
      'FlashtraceWarning',
    );
  }
}
