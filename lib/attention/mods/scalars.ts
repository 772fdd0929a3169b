// Turns the ops that a mod calls on scalar tensors into steps, and differentiates them. Both come
// from the registry: an op's launch names its function, and its derivative is written in ops.
import type { Device } from '../../backend/device';
import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import type { Launch } from '../../backend/kernels/launch';
import { Storage, type Fake } from '../../backend/storage';
import { viewOf, type DType, type Shape, type View } from '../../backend/view';
import { checkModOp } from '../../conditions';
import { listOf } from '../../core/dispatch/arguments';
import { expectDtype } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { refuseFloat8 } from '../../core/float8';
import { mode, withMode } from '../../core/mode';
import type { ModTracer } from '../../core/recorders';
import { ops, type Arguments, type Op, type Spec } from '../../core/dispatch/registry';
import { countOf, denseStrides } from '../../core/shape';
import { captureSite } from '../../core/site';
import { Tensor } from '../../core/tensor';
import { typeFor, type TensorType } from '../../core/tensor-type';
import { LIMITS, type InputName, type Partial, type Results } from './expression';
import { MAX_ROW, noScalarForm, Rows, type Elements } from './rows';
import { StepList } from './step-list';

const COMPARISONS = ['eq', 'ne', 'lt', 'le', 'gt', 'ge', 'logicalAnd', 'logicalOr'];

/** An op that the mod called. */
export interface Call {
  readonly op: Op;
  readonly args: Arguments;
  readonly out: Tensor;
  readonly step: number;
}

function refuseBytes(dtype: unknown): void {
  if (dtype === 'uint8' || dtype === 'int8') throw noScalarForm('An 8-bit integer');
}

export class Scalars implements ModTracer, Elements {
  readonly list = new StepList();
  readonly tensors: Tensor[] = [];
  readonly calls: Call[] = [];
  private readonly rows = new Rows(this);
  private readonly types: { [Held in DType]?: TensorType } = {};
  private readonly steps = new Map<Storage, number>();
  /** The scalars that gradients can flow back from, and the loads that they end in. */
  private readonly tracked = new Set<Storage>();
  private readonly learned = new Map<Storage, number>();

  /** With `findsLines`, each scalar knows the line that made it. */
  constructor(
    private readonly device: Device,
    private readonly findsLines: boolean,
  ) {}

  /** Calls `body` with every op coming here. */
  run<T>(body: () => T): T {
    return withMode({ mod: this }, body);
  }

  input(name: InputName): Tensor {
    const isScore = name === 'score';
    const step = this.list.add({ kind: 'input', input: name, exact: !isScore, operands: [] });
    const input = this.scalar(step, isScore ? 'float32' : 'int32');
    if (isScore && mode.grad) this.tracked.add(input.storage);
    return input;
  }

  /** A scalar of the mod's own, or the load of a captured tensor of one element. */
  own(tensor: Tensor, where: string): Tensor {
    if (this.tracked.has(tensor.storage) && (!mode.grad || !this.isTracked(tensor)))
      return this.scalar(this.list.detached(this.stepOf(tensor)), 'float32', tensor.shape);
    if (this.steps.has(tensor.storage)) return tensor;
    if (tensor.numel() !== 1) throw noScalarForm(`${where} of a ${tensor.summary()}`);
    return this.load(tensor, [], tensor.shape);
  }

  stepOf({ storage }: View): number {
    return this.steps.get(storage) as number;
  }

  apply(op: Op, args: Arguments): Tensor | Tensor[] {
    checkModOp(op.name);
    refuseBytes(args.dtype);
    const ofRow = this.rows.apply(op, args);
    if (ofRow) return ofRow;
    if (op.name === 'gather') return this.gather(op, args);
    // A view of a captured tensor is captured in its turn, and so is the data of `tensor`.
    const base = op.aliases && (args[op.aliases] as Tensor);
    if (op.name === 'empty' || (base && !this.steps.has(base.storage)))
      return withMode({ mod: undefined }, () => ops[op.name](args));
    if (op.mutates || op.prepare || op.custom) throw noScalarForm(op.name);

    const own = mapTensors(args, (tensor) => this.own(tensor, op.name));
    const spec = op.meta(own) as Spec;
    if (Array.isArray(spec) || countOf(spec.shape) !== 1) throw noScalarForm(op.name);
    if (base) return viewAs(base, spec.shape);
    const out = this.scalar(-1, spec.dtype, spec.shape);
    const launches = listOf(op.launches?.(own, out, this.device) ?? []);
    if (launches.length !== 1 || launches[0].kernel !== 'Pointwise') throw noScalarForm(op.name);
    const step = this.pointwise(launches[0], out.dtype);
    this.steps.set(out.storage, step);
    if (mode.grad && isFloating(out.dtype) && Object.values(own).some((x) => this.isTracked(x)))
      this.tracked.add(out.storage);
    this.calls.push({ op, args: own, out, step });
    return out;
  }

  blank({ dtype }: Tensor, length: number): Tensor {
    const storage = new Storage(this.device, 0, { trace: this, site: {} });
    return new Tensor({ storage, offset: 0, shape: [length], strides: [1], dtype });
  }

  place(index: number): Tensor {
    return this.scalar(this.list.literal(index, true), 'int32');
  }

  hostRead(what: string): never {
    throw new FlashtraceError(
      'TRACING',
      `${what} reads a value to the host, but a mod is traced once and runs inside the kernel. Choose between values with ft.where, and capture a tensor as it is`,
    );
  }

  /** The derivatives of `result` with respect to `score` and to each load that wants a gradient. */
  differentiate(result: Tensor, score: Tensor): Omit<Results, 'value'> {
    const literal = (value: number): number => this.list.literal(value, false);
    const grads = new Map<Storage, Tensor>();
    const deliver = (to: unknown, grad: unknown): void => {
      if (!this.isTracked(to) || !(grad instanceof Tensor)) return;
      grads.set(to.storage, grads.get(to.storage)?.add(grad) ?? grad);
    };
    deliver(result, this.scalar(literal(1), 'float32'));
    for (const { op, args, out } of this.calls.toReversed()) {
      const grad = grads.get(out.storage);
      if (!grad || this.learned.has(out.storage)) continue;
      if (!op.backward) throw new FlashtraceError('AUTOGRAD', `${op.name} has no derivative`);
      const names = Object.keys(args).filter((name) => this.isTracked(args[name]));
      // New handles, since a scope may have disposed of the mod's own.
      const saved = mapTensors({ out, ...args }, (tensor) => new Tensor(tensor));
      const byName = op.backward(grad, saved, Object.fromEntries(names.map((n) => [n, true])));
      for (const name of names) deliver(args[name], byName[name]);
    }
    const derivativeBy = (storage: Storage): number => {
      const grad = grads.get(storage);
      return grad ? this.list.converted(this.stepOf(grad), false) : literal(0);
    };
    return {
      slope: derivativeBy(score.storage),
      partials: [...this.learned]
        .filter(([storage]) => grads.has(storage))
        .map(([storage, load]): Partial => ({ load, derivative: derivativeBy(storage) })),
    };
  }

  private isTracked(value: unknown): value is Tensor {
    return (
      value instanceof Tensor &&
      value.historyVersion !== undefined &&
      this.tracked.has(value.storage)
    );
  }

  /** Every float is a float32. */
  private scalar(step: number, dtype: DType, shape: Shape = []): Tensor {
    const storage = new Storage(this.device, 0, {
      trace: this,
      site: this.findsLines ? captureSite() : {},
    });
    this.steps.set(storage, step);
    const held = isFloating(dtype) ? 'float32' : dtype;
    const type = (): TensorType => typeFor(this.device, held, shape, denseStrides(shape));
    return new Tensor(
      { storage, offset: 0 },
      shape.length ? type() : (this.types[held] ??= type()),
    );
  }

  private pointwise({ fn, exact, inputs }: Launch<'Pointwise'>, dtype: DType): number {
    const { list } = this;
    const operands = inputs.map((input) =>
      typeof input === 'number' ? list.constant(input, exact) : this.stepOf(input),
    );
    let step = list.apply(fn, exact, operands);
    if (dtype === 'bool' && !COMPARISONS.includes(fn))
      step = list.apply('ne', exact, [step, list.literal(0, exact)]);
    return list.converted(step, !isFloating(dtype));
  }

  private gather(op: Op, args: Arguments): Tensor {
    const { table, indices } = args as { table: Tensor; indices: Tensor[] };
    if (this.steps.has(table.storage)) throw noScalarForm('at of a scalar');
    const rest = table.shape.slice(indices.length);
    if (rest.length === 1 && rest[0] > 1 && rest[0] <= MAX_ROW)
      return this.rows.of(rest[0], (i) =>
        this.gather(op, { table, indices: [...indices, this.place(i)] }),
      );
    if (indices.length > table.ndim || countOf(rest) !== 1) {
      const expected = `one for each dim of ${formatShape(table.shape)}, or for all but a last of at most ${MAX_ROW}`;
      throw badArgument('at', 'the indices', expected, indices.length, 'SHAPE_MISMATCH');
    }
    const steps = indices.map((index, i) => {
      expectDtype('at', `indices[${i}]`, index, 'int32');
      return this.stepOf(this.own(index, 'at'));
    });
    const out = this.load(table, steps, rest);
    this.calls.push({ op, args: {}, out, step: this.stepOf(out) });
    return out;
  }

  private load(table: Tensor, indices: number[], shape: Shape): Tensor {
    refuseFloat8('a mod', 'a captured tensor', table);
    refuseBytes(table.dtype);
    if (table.ndim > LIMITS.rank || table.shape.some((size) => size >= 2 ** 31)) {
      const expected = `of at most ${LIMITS.rank} dims, each under 2^31`;
      throw badArgument('at', 'a captured tensor', expected, table, 'SHAPE_MISMATCH');
    }
    if (!this.tensors.includes(table)) this.tensors.push(table);
    const [tensor, exact] = [this.tensors.indexOf(table), !isFloating(table.dtype)];
    const step = this.list.add({ kind: 'lookup', tensor, exact, operands: indices });
    const isCut = !mode.grad && table.requiresGrad && this.tracked.size > 0;
    const loaded = this.scalar(isCut ? this.list.detached(step) : step, table.dtype, shape);
    if (mode.grad && table.requiresGrad) {
      this.tracked.add(loaded.storage);
      this.learned.set(loaded.storage, step);
    }
    return loaded;
  }
}

export function siteOf({ out }: Call): NonNullable<Fake['site']> {
  return (out.storage.fake as Fake).site ?? {};
}

function viewAs(scalar: Tensor, shape: Shape): Tensor {
  const view = new Tensor(viewOf(scalar, { shape, strides: denseStrides(shape) }));
  view.historyVersion = scalar.historyVersion;
  return view;
}

function mapTensors(args: Arguments, replace: (tensor: Tensor) => Tensor): Arguments {
  const mapped: Record<string, unknown> = {};
  for (const name in args) {
    const value = args[name];
    mapped[name] = value instanceof Tensor ? replace(value) : value;
  }
  return mapped;
}
