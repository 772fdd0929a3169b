// `verify`: a trace written out in full, to compare with another that the same guards let through.
import { createHash } from 'node:crypto';
import { describe, FlashtraceError, formatShape } from '../backend/errors';
import type { Storage } from '../backend/storage';
import type { View } from '../backend/view';
import { userLine, type Site } from '../core/site';
import { Tensor } from '../core/tensor';
import { changed, nameOf } from './guards';
import { textOf } from './node';
import type { Details, Trace } from './trace';
import { namedLeaves } from './tree';
import { effectOf, type Outcome } from './variant';

/** An op, or what the body leaves behind. */
interface Step {
  readonly name: string;
  readonly site?: Site;
  readonly values: ReadonlyMap<string, string>;
}

export type Transcript = readonly Step[];

function describeData(values: ArrayLike<number>): string {
  const digest = createHash('sha256').update(Float64Array.from(values)).digest('hex');
  return `host data ${describe(values)} (${digest.slice(0, 12)})`;
}

/** Names each storage by where it comes from, which is the same in two traces that agree. */
function viewDescriber(trace: Trace, { constants }: Details): (view: View) => string {
  const names = new Map<Storage, string>();
  const name = (storage: Storage, text: string): unknown =>
    names.has(storage) || names.set(storage, text);
  trace.standIns.forEach(({ storage }, i) => name(storage, nameOf(i)));
  constants.forEach((values, storage) => name(storage, describeData(values)));
  for (const [owner, { initial }] of trace.gradSlots)
    for (const { storage } of initial ?? []) name(storage, `the grad of #${owner.storage.serial}`);
  [...trace.storages].forEach((storage, i) => name(storage, `intermediate ${i}`));
  return ({ storage, dtype, shape, strides, offset }) =>
    `${names.get(storage) ?? `captured tensor #${storage.serial}`} as ${dtype} ${formatShape(shape)} (strides ${formatShape(strides)}, offset ${offset})`;
}

export function transcriptOf(trace: Trace, details: Details, outcome: Outcome): Transcript {
  const describeView = viewDescriber(trace, details);
  const texts = (values: [string, unknown][]): Step['values'] =>
    new Map(values.map(([name, value]) => [name, textOf(value, describeView)]));
  const grads = [...trace.gradSlots.values()]
    .map(effectOf)
    .map(({ owner, final }, i): [string, unknown] => [
      `grad ${i}, of ${nameOf(owner)}${owner instanceof Tensor ? ` #${owner.storage.serial}` : ''},`,
      final,
    ]);
  const results = namedLeaves(outcome.skeleton.filled(outcome.tensors), 'result');
  return [
    ...trace.nodes.map((node) => ({
      name: node.op.name,
      site: details.sites.get(node),
      values: texts(Object.entries(node.args)),
    })),
    { name: 'the end of the body', values: texts([...results, ...grads]) },
  ];
}

function placed({ name, site }: Step): string {
  return site ? `${name} at ${userLine(site)}` : name;
}

function differenceOf(before: Step, now: Step): string | undefined {
  if (before.name !== now.name) return `it now reaches ${placed(now)}, and not ${placed(before)}`;
  for (const name of new Set([...before.values.keys(), ...now.values.keys()])) {
    const [was, is] = [before, now].map(({ values }) => values.get(name) ?? 'absent');
    if (was !== is) return `${now.site ? 'in' : 'at'} ${placed(now)}, ${changed(name, was, is)}`;
  }
  return undefined;
}

export function expectSameTranscript(where: string, before: Transcript, now: Transcript): void {
  // Both finish with the end of the body, so a difference comes before either runs out.
  for (const [i, step] of before.entries()) {
    const difference = differenceOf(step, now[i]);
    if (!difference) continue;
    throw new FlashtraceError(
      'TRACING',
      `${where} depends on JavaScript state that has changed since it was traced: ${difference}. Pass that state as an argument, or keep it in a tensor and change it in place`,
    );
  }
}
