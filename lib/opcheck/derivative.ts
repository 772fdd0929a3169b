// Compares `backward` with finite differences.
import { FlashtraceError } from '../backend/errors';
import { FLOAT8, type DType } from '../backend/view';
import { propagate } from '../core/autograd/backward';
import type { NamedTensor } from '../core/dispatch/arguments';
import { tensorsOf } from '../core/dispatch/arguments';
import type { Arguments } from '../core/dispatch/registry';
import { isFloating } from '../core/dtype';
import { withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import { repeatsElements } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { zerosLike } from '../ops/creation';
import { tensor } from '../ops/host/data';
import { formatIndex, largestFinite, ROUNDING } from './compare';
import { labelOf, type Subject } from './subject';

/** Of each argument. */
const MAX_PROBES = 32;

/** By the coarsest dtype involved: the step, and the share of the gradient's size that may be error. */
const PRECISIONS: Partial<Record<DType, { step: number; tolerance: number }>> = {
  bfloat16: { step: 2 ** -3, tolerance: 2 ** -4 },
  float16: { step: 2 ** -5, tolerance: 2 ** -6 },
  float32: { step: 2 ** -7, tolerance: 2 ** -11 },
};

/** Weights on the results at these multiples of the step. Beside a kink, one of the last two is right. */
const OFFSETS = [-2, -1, 1, 2];
const STENCILS = [
  [1 / 12, -8 / 12, 8 / 12, -1 / 12],
  [1 / 2, -2, 0, 0],
  [0, 0, 2, -1 / 2],
];

/** Evenly spread over [0, 1), with no period that a tensor's shape could share. */
const quasiRandom = (i: number): number => ((i + 1) * 0.6180339887498949) % 1;

/** The arguments that have `requiresGrad`, or if none has, all that could. */
export function variablesOf({ op, args }: Subject): NamedTensor[] {
  const hasFloat8 =
    args.dtype === FLOAT8 || tensorsOf(args).some(({ tensor }) => tensor.dtype === FLOAT8);
  if (!op.backward || hasFloat8) return [];
  const floats = tensorsOf(args).filter(
    ({ name, tensor }) => isFloating(tensor.dtype) && !op.mutates?.includes(name),
  );
  const chosen = floats.filter(({ tensor }) => tensor.requiresGrad);
  return chosen.length > 0 ? chosen : floats;
}

/** Fresh arguments, in which each variable is a leaf whose elements can be changed one by one. */
export function withLeaves(
  subject: Subject,
  variables: readonly NamedTensor[],
): [Arguments, Tensor[]] {
  const args = { ...subject.freshArguments() };
  const leaves = variables.map(({ name, index }) => {
    const [holder, key] = (index === undefined ? [args, name] : [args[name], index]) as [
      Record<string, Tensor>,
      string,
    ];
    const shared = holder[key].storage.refCount > 1 || repeatsElements(holder[key]);
    const leaf = (holder[key] = shared ? holder[key].clone() : holder[key]);
    leaf.requiresGrad = true;
    return leaf;
  });
  return [args, leaves];
}

/** Fixed weights, exact in every float dtype, that make one number of an output. */
function weightsFor(output: Tensor): Float32Array {
  return new Float32Array(output.numel()).map(
    (_, i) => (i % 3 === 1 ? -1 : 1) * (0.25 + Math.floor(48 * quasiRandom(i)) / 64),
  );
}

/** The gradients of that number, with zeros for a leaf that none reaches. */
export function gradientsOf(output: Tensor, leaves: readonly Tensor[]): Tensor[] {
  const { shape, dtype, device } = output;
  return temporaries(() => {
    const root = {
      source: output.source(),
      grad: tensor(weightsFor(output), { shape, dtype, device }),
    };
    const found = propagate([root], (source) => leaves.includes(source as Tensor), {
      retainGraph: false,
      createGraph: false,
    });
    return leaves.map((leaf) => found.get(leaf) ?? zerosLike(leaf));
  });
}

/** One output's dependence on one variable, around the given arguments. */
class FiniteDifferences {
  private readonly weights: Float32Array;
  private readonly centre: ArrayLike<number>;
  private readonly typical: number;
  private readonly values: Float32Array;
  private readonly dtype: DType;

  constructor(
    private readonly subject: Subject,
    private readonly variable: NamedTensor,
    private readonly outputIndex: number,
    output: Tensor,
  ) {
    this.weights = weightsFor(output);
    this.centre = output.dataSync();
    const finite = Float32Array.from(this.centre).filter(Number.isFinite);
    this.typical = finite.reduce((sum, value) => sum + Math.abs(value), 0) / (finite.length || 1);
    this.values = variable.tensor.dataSync() as Float32Array;
    const own = variable.tensor.dtype;
    this.dtype = ROUNDING[own] > ROUNDING[output.dtype] ? own : output.dtype;
  }

  /** The slope along one element, if `claimed` is not it. `scale` is the size of the whole gradient. */
  findMismatch(position: number, claimed: number, scale: number): number | undefined {
    const value = this.values[position];
    if (!Number.isFinite(value)) return undefined;
    const { step: relativeStep, tolerance } = PRECISIONS[this.dtype] as {
      step: number;
      tolerance: number;
    };
    const size = 2 ** Math.floor(Math.log2(Math.abs(value) || 1));
    let measured: number | undefined;
    // An op may bend at the scale of a small value, as log does, or well within a large one, as sin does.
    const fine = Math.max(Math.min(size, 1) * relativeStep, 4 * size * ROUNDING[this.dtype]);
    for (const step of new Set([Math.max(size, 1) * relativeStep, fine])) {
      const changes = OFFSETS.map((offset) => this.changeAt(position, value + offset * step));
      for (const stencil of STENCILS) {
        const combine = (term: (weight: number, i: number) => number): number =>
          stencil.reduce((sum, weight, i) => (weight ? sum + term(weight, i) : sum), 0) / step;
        const slope = combine((weight, i) => weight * changes[i].change);
        const noise = combine((weight, i) => Math.abs(weight) * changes[i].noise);
        if (Number.isFinite(slope) && Math.abs(slope - claimed) <= tolerance * scale + noise)
          return undefined;
        measured ??= slope;
      }
    }
    return measured;
  }

  /** How far the weighted output moves with one element set to `value`, and how much may be rounding. */
  private changeAt(position: number, value: number): { change: number; noise: number } {
    const moved = temporaries(() => {
      const [args, [leaf]] = withLeaves(this.subject, [this.variable]);
      return withMode({ grad: false }, () => {
        leaf.copy_(tensor(this.values.with(position, value), { shape: leaf.shape }));
        return this.subject.call(args)[this.outputIndex].dataSync();
      });
    });
    let [change, squares] = [0, 0];
    this.weights.forEach((weight, i) => {
      if (Object.is(moved[i], this.centre[i])) return;
      change += weight * (moved[i] - this.centre[i]);
      squares += (weight * Math.max(Math.abs(moved[i]), this.typical)) ** 2;
    });
    return { change, noise: 4 * ROUNDING[this.dtype] * Math.sqrt(squares) };
  }
}

function probesOf(count: number): number[] {
  return Array.from({ length: Math.min(count, MAX_PROBES) }, (_, i) =>
    count <= MAX_PROBES ? i : Math.floor(count * quasiRandom(i)),
  );
}

/** Says whether the output has a gradient to check. */
function checkOutput(subject: Subject, variables: readonly NamedTensor[], index: number): boolean {
  const [args, leaves] = withLeaves(subject, variables);
  const output = subject.call(args)[index];
  if (!output.requiresGrad) return false;
  const grads = subject.attempt('backward', () => {
    try {
      return gradientsOf(output, leaves);
    } catch (error) {
      // Later outputs may be statistics for the op's own backward pass, which refuse a gradient.
      if (index > 0 && error instanceof FlashtraceError && error.code === 'AUTOGRAD')
        return undefined;
      throw error;
    }
  });
  grads?.forEach((grad, i) => {
    const claimed = grad.dataSync();
    const scale = largestFinite(claimed);
    const differences = new FiniteDifferences(subject, variables[i], index, output);
    for (const position of probesOf(claimed.length)) {
      const measured = differences.findMismatch(position, claimed[position], scale);
      if (measured === undefined) continue;
      const [ours, theirs] = [claimed[position], measured].map((slope) =>
        Number(slope.toPrecision(5)),
      );
      throw subject.failure(
        `the gradient of ${labelOf(variables[i])} at ${formatIndex(position, grad.shape)}, from output ${index}, is ${ours} by backward, but ${theirs} by finite differences`,
      );
    }
  });
  return grads !== undefined;
}

/** Gives those of the `outputs` that have a gradient. */
export function checkDerivative(subject: Subject, outputs: readonly number[]): number[] {
  const variables = variablesOf(subject);
  return outputs.filter((index) => temporaries(() => checkOutput(subject, variables, index)));
}
