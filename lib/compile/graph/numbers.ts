// A number that is seen to change from call to call becomes an input of the graph, where its op is one
// pointwise launch. Such a launch computes the same from a constant and from a tensor that holds it.
import type { Device } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import { isView, type View } from '../../backend/view';
import { launchesOf } from '../../core/dispatch/kernels';
import type { Op } from '../../core/dispatch/registry';
import { exactness } from '../../core/mode';
import { broadcastView } from '../../core/shape';
import { nodeOf, type GraphNode, type OpCall } from './node';
import { textOf } from './text';

/** A call as text, without its tensors' addresses. The numbers that may become inputs are kept apart. */
export interface Outline {
  readonly text: string;
  readonly numbers: string;
}

const describeType = ({ storage, dtype, shape, strides }: View): string =>
  `${storage.device} ${dtype} ${shape.join()} ${strides.join()}`;

export function outlineOf({ op, args, out }: OpCall): Outline {
  // These kinds are values to compute with, and not sizes or dims.
  const isOperand = ([name, value]: [string, unknown]): boolean => {
    const kind = op.custom || typeof value !== 'number' ? undefined : op.schema[name];
    return typeof kind === 'string' && /^(operand|number|finite)/.test(kind);
  };
  const given = Object.entries(args).filter(([, value]) => value !== undefined);
  const fixed = given.map((entry) => (isOperand(entry) ? entry[0] : entry));
  return {
    text: textOf([op.name, exactness(), fixed, out], describeType),
    numbers: textOf(given.filter(isOperand), describeType),
  };
}

export interface Constants {
  /** The scalar function, and whether it computes in int32. */
  readonly fn: string;
  readonly exact: boolean;
  readonly values: readonly number[];
}

/** Undefined unless the op is one pointwise launch. */
export function constantsOf({ op, args, out, device }: OpCall): Constants | undefined {
  const launches = launchesOf(op, args, out, device);
  if (launches.length !== 1 || launches[0].kernel !== 'Pointwise') return undefined;
  const { fn, exact, inputs } = launches[0];
  return { fn, exact, values: inputs.filter((input) => typeof input === 'number') };
}

export function areAlike(a: Constants | undefined, b: Constants | undefined): boolean {
  return !!a && !!b && a.fn === b.fn && a.exact === b.exact && a.values.length === b.values.length;
}

function reading(launch: Launch<'Pointwise'>, numbers: readonly View[]): Launch {
  let next = 0;
  const inputs = launch.inputs.map((input) =>
    isView(input) ? input : broadcastView(numbers[next++], launch.out.shape),
  );
  return { ...launch, inputs };
}

/** The memory from which one graph reads its changing numbers, four bytes for each. */
export class NumberInputs {
  private readonly floats: Float32Array;
  private readonly storages = new Map<Device, Storage>();
  private used = 0;

  constructor(numbers: readonly Constants[]) {
    this.floats = new Float32Array(numbers.flatMap(({ values }) => values).length);
  }

  /** The same op, reading the next of these numbers. */
  readBy(node: GraphNode): GraphNode {
    const { op, device } = node;
    const { exact, values } = constantsOf(node) as Constants;
    const storage = this.storages.get(device) ?? new Storage(device, this.floats.byteLength);
    this.storages.set(device, storage);
    const dtype = exact ? 'int32' : 'float32';
    const inputs = values.map(() => ({
      storage,
      dtype,
      offset: this.used++,
      shape: [],
      strides: [],
    }));
    const launches: Op['launches'] = (args, out) =>
      reading(
        launchesOf(op, args, out, device)[0] as Launch<'Pointwise'>,
        args.numberInputs as View[],
      );
    return nodeOf({
      ...node,
      op: { ...op, launches },
      args: { ...node.args, numberInputs: inputs },
    });
  }

  /** Calls `run` with these numbers in memory. */
  during(numbers: readonly Constants[], run: () => void): void {
    if (numbers.length === 0) return run();
    const integers = new Int32Array(this.floats.buffer);
    let next = 0;
    for (const { exact, values } of numbers)
      for (const value of values) (exact ? integers : this.floats)[next++] = value;
    for (const storage of this.storages.values()) storage.retain();
    try {
      for (const storage of this.storages.values()) storage.allocate().write(0, this.floats);
      run();
    } finally {
      for (const storage of this.storages.values()) storage.release();
    }
  }
}
