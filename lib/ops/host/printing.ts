// What `console.log` shows of a tensor.
import { inspect, type InspectOptions } from 'node:util';
import { formatShape } from '../../backend/errors';
import { MAX_RANK } from '../../backend/view';
import { describeSharding } from '../../backend/world/mesh';
import { holdsFloats } from '../../core/dtype';
import { mode, untraced } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { Tensor } from '../../core/tensor';
import { cat } from '../layout/joins';
import { entriesOf, nest } from './data';

/** A tensor with more elements shows only its corners. */
const WHOLE_ELEMENTS = 1000;
/** How many entries show at each end of a long dim. */
const EDGE = 3;
/** Past this many even the corners are left out. */
const CORNER_ELEMENTS = (2 * EDGE) ** 5;

function roundedValues(x: Tensor): Float64Array {
  return Float64Array.from(x.dataSync(), (value) =>
    holdsFloats(x.dtype) ? Number(value.toPrecision(5)) : value,
  );
}

/** Every dim is narrowed before anything is copied. */
function cornersOf(x: Tensor): Tensor {
  const dim = x.shape.findIndex((size) => size > 2 * EDGE);
  if (dim < 0) return x;
  return cat(
    [0, -EDGE].map((start) => cornersOf(x.narrow(dim, start, EDGE))),
    dim,
  );
}

function abridged(x: Tensor, { colors }: InspectOptions): string {
  const values = untraced(() => temporaries(() => roundedValues(cornersOf(x))));
  const shown = Array.from(values, (value) => (x.dtype === 'bool' ? value !== 0 : value));
  const widths = shown.map((value) => inspect(value).length);
  const width = Math.max(...widths);
  const cells = shown.map((value, i) => ' '.repeat(width - widths[i]) + inspect(value, { colors }));
  let next = 0;
  const list = (dim: number): string => {
    if (dim === x.ndim) return cells[next++];
    const items = Array.from({ length: Math.min(x.shape[dim], 2 * EDGE) }, () => list(dim + 1));
    if (x.shape[dim] > 2 * EDGE) items.splice(EDGE, 0, '...');
    if (dim === x.ndim - 1) return `[ ${items.join(', ')} ]`;
    return `[\n${items.join(',\n').replace(/^/gm, '  ')}\n]`;
  };
  return list(0);
}

/** Printing never reads from inside a trace or from other ranks, and error messages (`brief`) never read. */
function print(
  this: Tensor,
  _depth: number,
  options: InspectOptions & { brief?: boolean },
): string {
  if (options.brief) return `a ${this.summary()}`;
  const title = `Tensor(${this.dtype} ${formatShape(this.shape)} on ${this.device}${describeSharding(this.sharding)}${this.disposed ? ', disposed' : ''})`;
  const readable = !this.disposed && !this.storage.fake && !mode.tracer && this.device !== 'meta';
  if (!readable || this.sharding) return title;
  if (entriesOf(this.shape) <= WHOLE_ELEMENTS) {
    const nested = nest(roundedValues(this), this.shape, 0, this.dtype === 'bool');
    return `${title} ${inspect(nested, { depth: MAX_RANK, colors: options.colors })}`;
  }
  const corners = countOf(this.shape.map((size) => Math.min(size, 2 * EDGE)));
  return corners === 0 || corners > CORNER_ELEMENTS || mode.mod
    ? title
    : `${title} ${abridged(this, options)}`;
}

Object.defineProperty(Tensor.prototype, inspect.custom, { value: print });
