// Runs the kernel on outputs of opcheck's own, to see just what it writes.
import { formatShape } from '../backend/errors';
import { Storage } from '../backend/storage';
import { BYTES } from '../backend/view';
import { listOf, tensorsOf } from '../core/dispatch/arguments';
import { runKernel } from '../core/dispatch/kernels';
import type { Arguments, Spec } from '../core/dispatch/registry';
import { temporaries } from '../core/scope';
import { denseStrides, spanOf } from '../core/shape';
import { Tensor } from '../core/tensor';
import {
  formatIndex,
  layoutDifference,
  outputDifference,
  valueDifference,
  valuesOf,
  type Values,
} from './compare';
import { bytesIn, placesOf, strayWrite } from './memory';
import { labelOf, type Subject } from './subject';

/** No value has both patterns, so an element that keeps each in turn was never written. */
const FILLERS = [0xff, 0x00];
/** In bytes. The least keeps the alignment that an allocation has. */
const MARGIN = { least: 4096, most: 16 << 20 };

interface Written extends Values {
  /** Whether each element still holds the filler. */
  readonly untouched: Uint8Array;
}

/** An output with a margin on each side, whose `copy_` neither broadcasts nor casts. */
function guardedOutput(subject: Subject, name: string, spec: Spec, filler: number): Tensor {
  const { shape, dtype, strides = denseStrides(shape), device = subject.device } = spec;
  const bytes = spanOf(shape, strides) * BYTES[dtype];
  // Room for a kernel that takes a dim of 1 to be padded to 128.
  const after = Math.min(MARGIN.least + 128 * bytes, MARGIN.most);
  const storage = new Storage(device, MARGIN.least + bytes + after).allocate();
  storage.write(0, new Uint8Array(storage.bytes).fill(filler));
  const output = new Tensor({
    storage,
    offset: MARGIN.least / BYTES[dtype],
    shape,
    strides,
    dtype,
  });
  output.copy_ = (source) => {
    const difference =
      source instanceof Tensor &&
      layoutDifference(name, { shape, dtype }, source, ['by meta', 'as the kernel computes it']);
    if (difference)
      throw subject.failure(`${difference}. If that is meant, use expand() or to() before copy_()`);
    return Tensor.prototype.copy_.call(output, source);
  };
  return output;
}

function inspectOutput(subject: Subject, name: string, output: Tensor, filler: number): Written {
  const bytes = bytesIn(output.storage);
  const size = BYTES[output.dtype];
  const stray = strayWrite(new Uint8Array(bytes.length).fill(filler), bytes, [output]);
  if (stray >= 0) {
    const offset = Math.floor(stray / size) - output.offset;
    throw subject.failure(
      `the kernel wrote outside ${name}, a ${output.summary()}, at element offset ${offset}`,
    );
  }
  const untouched = Uint8Array.from(placesOf(output), (place) =>
    Number(bytes.subarray(place, place + size).every((byte) => byte === filler)),
  );
  return { ...valuesOf(output), untouched };
}

/** Gives a check, for after the kernel, that it has changed only what `mutates` lists. */
function watchInputs(subject: Subject, args: Arguments): () => void {
  const inputs = tensorsOf(args);
  const declared = inputs.filter(({ name }) => subject.op.mutates?.includes(name));
  const checks = inputs.map((input) => {
    const { storage } = input.tensor;
    const writable = declared
      .map(({ tensor }) => tensor)
      .filter((tensor) => tensor.storage === storage);
    const [before, version] = [bytesIn(storage), storage.version];
    return () => {
      // The version shows a write that happens to leave these values as they were.
      const bumped = writable.length === 0 && storage.version !== version;
      if (!bumped && strayWrite(before, bytesIn(storage), writable) < 0) return;
      throw subject.failure(
        writable.length > 0
          ? `the kernel wrote memory beside ${labelOf(input)} that mutates does not cover`
          : `the kernel changed ${labelOf(input)}, which mutates does not list`,
      );
    };
  });
  return () => checks.forEach((check) => check());
}

/** Gives a check that the kernel has neither kept nor dropped a handle on what it was lent. */
function watchHandles(
  subject: Subject,
  lent: readonly [name: string, tensor: Tensor][],
): () => void {
  const refCount = lent.map(([, { storage }]) => storage.refCount);
  return () =>
    lent.forEach(([name, tensor], i) => {
      if (tensor.disposed) throw subject.failure(`the kernel disposed of ${name}`);
      if (tensor.storage.refCount > refCount[i])
        throw subject.failure(
          `the kernel kept an alias of ${name}, whose memory a graph will reuse`,
        );
    });
}

function runGuarded(subject: Subject, filler: number): Written[] {
  const { op, device } = subject;
  const given = subject.freshArguments();
  const args = { ...given, ...op.prepare?.(given) };
  const specs = op.meta(args);
  const outputs = listOf(specs).map((spec, i) =>
    guardedOutput(subject, `output ${i}`, spec, filler),
  );
  const checks = [
    watchHandles(subject, [
      ...tensorsOf(args).map((input): [string, Tensor] => [labelOf(input), input.tensor]),
      ...outputs.map((output, i): [string, Tensor] => [`output ${i}`, output]),
    ]),
    watchInputs(subject, args),
  ];
  subject.attempt('the kernel', () =>
    runKernel(op, args, Array.isArray(specs) ? outputs : outputs[0], device),
  );
  for (const check of checks) check();
  return outputs.map((output, i) => inspectOutput(subject, `output ${i}`, output, filler));
}

export function checkKernel(subject: Subject): void {
  const [first, second] = FILLERS.map((filler) => temporaries(() => runGuarded(subject, filler)));
  const sides = ['on one run', 'on the next'] as const;
  const difference = outputDifference(first, second, sides, (name, a, b) => {
    const changed = layoutDifference(name, a, b, sides);
    if (changed) return changed;
    const unwritten = a.untouched.map((flag, i) => flag & b.untouched[i]);
    const count = unwritten.reduce((sum, flag) => sum + flag, 0);
    if (count > 0) {
      const place = formatIndex(unwritten.indexOf(1), a.shape);
      return `the kernel left ${count} of the ${unwritten.length} elements of ${name} unwritten, the first at ${place}. Meta gives it shape ${formatShape(a.shape)}`;
    }
    const unstable = valueDifference(name, a, b, sides);
    return (
      unstable &&
      `${unstable}: the kernel reads its output before writing it, or does not repeat itself`
    );
  });
  if (difference) throw subject.failure(difference);
}
