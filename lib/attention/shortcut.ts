// A small call of attention takes the host longer than the device, and mostly for checks. So a plain
// call that is just like one which passed them goes straight to the launch that that one made.
import { PreparedLaunch } from '../backend/launch';
import { Storage } from '../backend/storage';
import { BYTES, FLOAT8, viewOf, type View } from '../backend/view';
import { isPlainObject, KINDS } from '../core/checks';
import { mode } from '../core/mode';
import { recording } from '../core/dispatch/recorder';
import type { Spec } from '../core/dispatch/registry';
import { countOf, denseStrides, sameShape } from '../core/shape';
import { Tensor } from '../core/tensor';
import { forwardLaunch } from './launches';
import { pathFor, type AttentionPath } from './paths';
import { describeResults, MAX_FUSED_DIM, widestDim, type Problem } from './problem';

const MAX_SHORTCUTS = 8;

/** Whether an op on it would only read it: with no cast, no history, and no error. */
function isPlain(x: unknown): x is Tensor {
  return (
    x instanceof Tensor &&
    !x.disposed &&
    !x.sharding &&
    x.dtype !== FLOAT8 &&
    !x.storage.fake &&
    !x.storage.pendingOps &&
    x.dtype === (mode.autocast ?? x.dtype) &&
    (!mode.grad ||
      (!x.requiresGrad &&
        (x.historyVersion ?? x.storage.historyVersion) === x.storage.historyVersion))
  );
}

/** Undefined for options that hold more than numbers and names, or that draw random ones. */
function keyOf(options: unknown): string | undefined {
  if (options === undefined) return '';
  if (!isPlainObject(options) || options.dropout) return undefined;
  let key = '';
  for (const name in options) {
    const value = options[name];
    if (value === undefined) continue;
    const isWindow = name === 'window' && KINDS.ints.test(value);
    if (!isWindow && !['boolean', 'number', 'string'].includes(typeof value)) return undefined;
    key += JSON.stringify([name, value]);
  }
  return key;
}

/** The layout, on a storage of its own that has no memory. */
function blank({ shape, dtype, strides = denseStrides(shape), offset = 0 }: Spec, q: Tensor): View {
  const storage = new Storage(q.device, countOf(shape) * BYTES[dtype]);
  return { storage, dtype, offset, shape, strides };
}

class Shortcut {
  private readonly path: AttentionPath;
  /** q, k and v, then `out`, and `lse` beside its residual. */
  private readonly views: readonly View[];
  private readonly launch: PreparedLaunch;

  constructor(
    private readonly key: string,
    problem: Problem,
  ) {
    const [result, rows] = describeResults(problem);
    const specs = [problem.q, problem.k, problem.v, result, { ...rows, shape: [2, ...rows.shape] }];
    const [q, k, v, out, both] = (this.views = specs.map((spec) => blank(spec, problem.q)));
    const [lse, lseResidual] = [0, both.strides[0]].map((offset) =>
      viewOf(both, { shape: rows.shape, strides: both.strides.slice(1), offset }),
    );
    const path = (this.path = pathFor(problem.q.device));
    const launch = forwardLaunch({ ...problem, q, k, v, path }, { out, lse, lseResidual });
    this.launch = new PreparedLaunch(problem.q.device, [launch], this.views);
  }

  serves(key: string, inputs: readonly Tensor[]): boolean {
    const isLike = (x: Tensor, i: number): boolean => {
      const { storage, dtype, offset, shape, strides } = this.views[i];
      const isPlaced = x.device === storage.device && x.dtype === dtype && x.offset === offset;
      return isPlaced && sameShape(x.shape, shape) && sameShape(x.strides, strides);
    };
    return key === this.key && inputs.every(isLike) && pathFor(inputs[0].device) === this.path;
  }

  run([q, k, v]: readonly Tensor[]): Tensor {
    const [, , , layout, { storage: rows }] = this.views;
    const out = new Tensor({
      ...viewOf(layout),
      storage: new Storage(q.device, layout.storage.bytes),
    });
    const lse = new Storage(q.device, rows.bytes).retain();
    try {
      out.storage.allocate();
      this.launch.run([q, k, v], [out, { storage: lse.allocate() }]);
      return out;
    } catch (error) {
      out.dispose();
      throw error;
    } finally {
      lse.release();
    }
  }
}

/** The newest comes first. */
const shortcuts: Shortcut[] = [];

/** Attention's result: by a shortcut where one serves, and else from `dispatch`. */
export function byShortcut(
  inputs: readonly [q: Tensor, k: Tensor, v: Tensor],
  options: object | undefined,
  dispatch: () => Tensor,
): Tensor {
  const isEager = !mode.tracer && !mode.mod && !recording.recorder && !mode.tape;
  const key = isEager && inputs.every(isPlain) ? keyOf(options) : undefined;
  if (key === undefined) return dispatch();
  const known = shortcuts.find((shortcut) => shortcut.serves(key, inputs));
  if (known) return known.run(inputs);

  const out = dispatch();
  const [q, k, v] = inputs;
  if (out.device === 'meta' || out.numel() === 0 || widestDim({ q, k, v }) > MAX_FUSED_DIM)
    return out;
  if (shortcuts.unshift(new Shortcut(key, { ...options, q, k, v })) > MAX_SHORTCUTS)
    shortcuts.pop();
  return out;
}
