import { badArgument } from '../../backend/errors';
import { viewOf, type Shape, type View } from '../../backend/view';
import { expectShape, KINDS, oneOf, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { broadcastsTo, broadcastView } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { described } from '../../ir/bundle';
import type { Expression } from '../../ir/expr';
import { load, select, store, trace } from '../../ir/trace';
import { dense, denseFloats } from '../layout/copies';
import { broadcasting, numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { expectLayout, floatOperand } from '../shared/operands';

type Layout = 'bshd' | 'bhsd' | 'thd';

export interface RotaryOptions {
  /** Pairs are neighbours (GPT-J), and not the two halves (GPT-NeoX, Llama). */
  interleaved?: boolean;
  /** int32 `[S]` or `[B, S]`; `[T]` when packed. By default 0, 1, 2, … */
  positions?: Tensor;
  layout?: Layout;
}

const LAYOUT = oneOf('bshd', 'bhsd', 'thd');
const OPTIONS = { interleaved: KINDS.boolean, positions: KINDS.tensor, layout: LAYOUT };

/** Of a shape or of labels: those of the dims that count tokens. */
const ofTokens = <T>(dims: readonly T[], layout: Layout): T[] =>
  dims.slice(0, -1).toSpliced(layout.indexOf('h'), 1);

/** The first and the second elements of the pairs. */
function halvesOf(x: Tensor, pairs: number, interleaved: boolean): Tensor[] {
  const turned = x.narrow(-1, 0, 2 * pairs).to('float32');
  const shape: Shape = [...x.shape.slice(0, -1), ...(interleaved ? [pairs, 2] : [2, pairs])];
  return turned.reshape(shape).unbind(interleaved ? -1 : -2);
}

function expectHeads(x: Tensor, layout: Layout): void {
  const fits = floatOperand('rotary', 'x', x).ndim === layout.length;
  expectLayout('rotary', 'x', x, fits, `of rank ${layout.length}, for layout '${layout}'`);
}

/** What the kernel computes, for the compiler to join with its neighbours. */
function expressionOf(tensors: readonly View[], interleaved: boolean, back: boolean): Expression {
  const [x, cos, sin, out] = tensors;
  const pairs = cos.shape[3];
  return trace(x.shape, (at) => {
    const dim = at[3];
    const pair = interleaved ? dim.truncDiv(2) : select(dim.lt(pairs), dim, dim.sub(pairs));
    const isSecond = interleaved ? dim.ne(pair.mul(2)) : dim.ge(pairs);
    const gap = interleaved ? 1 : pairs;
    const [own, other] = [dim, dim.add(select(isSecond, -gap, gap))].map((place) =>
      load(x, at.with(3, place)),
    );
    const [c, s] = [cos, sin].map((table) => load(table, at.with(3, pair)));
    const sign = select(isSecond, back ? -1 : 1, back ? 1 : -1);
    store(out, at, select(dim.lt(2 * pairs), own.mul(c).add(other.mul(s.mul(sign))), own));
  });
}

/** `cos` and `sin` have a row for each token. */
const rotaryOp = register({
  name: 'rotatePairs',
  schema: {
    x: 'tensor',
    cos: 'tensor',
    sin: 'tensor',
    layout: LAYOUT,
    interleaved: 'boolean',
    backwards: 'boolean?',
  },
  prepare: ({ x, cos, sin }) => ({
    x: x.strides.at(-1) === 1 ? x : dense(x),
    cos: denseFloats('rotary', 'cos', cos),
    sin: denseFloats('rotary', 'sin', sin),
  }),
  meta({ x, cos, sin, layout }) {
    expectHeads(x, layout);
    const [tokens, most] = [ofTokens(x.shape, layout), x.shape[x.ndim - 1] >> 1];
    const fits =
      (cos.shape.at(-1) ?? Infinity) <= most && broadcastsTo(cos.shape.slice(0, -1), tokens);
    expectLayout('rotary', 'cos', cos, fits, `[${tokens.join(', ')}, at most ${most}]`);
    expectShape('rotary', 'sin', sin, cos.shape, 'like cos');
    return { shape: x.shape, dtype: x.dtype };
  },
  sharding: byDims(({ x, cos, layout }) => {
    const dims = numbered(x.shape, -1);
    const rows = broadcasting(
      cos.shape.slice(0, -1),
      ofTokens(x.shape, layout),
      ofTokens(dims, layout),
    );
    return { args: { x: dims, cos: rows, sin: rows }, out: dims };
  }),
  launches({ x, cos, sin, layout, interleaved, backwards = false }, out) {
    const overHeads = (table: View): View => {
      const shape = x.shape.with(-1, table.shape[table.shape.length - 1]);
      const { strides } = broadcastView(table, shape.toSpliced(layout.indexOf('h'), 1));
      return viewOf(table, { shape, strides: strides.toSpliced(layout.indexOf('h'), 0, 0) });
    };
    const batched = (view: View): View =>
      broadcastView(view, layout === 'thd' ? [1, ...view.shape] : view.shape);
    const launch = {
      kernel: 'Rotary',
      x: batched(x),
      cos: batched(overHeads(cos)),
      sin: batched(overHeads(sin)),
      out: batched(out),
      interleaved,
      backwards,
    } as const;
    return described(launch, (tensors) => expressionOf(tensors, interleaved, backwards));
  },
  saves: (needs) => [needs.x && 'cos', needs.x && 'sin', (needs.cos || needs.sin) && 'x'],
  backward(
    grad,
    { x, cos, sin, layout, interleaved, backwards },
    needs,
  ): Partial<Record<'x' | 'cos' | 'sin', Tensor | false>> {
    const dx =
      needs.x && rotaryOp({ x: grad, cos, sin, layout, interleaved, backwards: !backwards });
    if (!needs.cos && !needs.sin) return { x: dx };
    const [[a, b], [da, db]] = [x, grad].map((heads) =>
      halvesOf(heads, cos.shape[cos.ndim - 1], interleaved),
    );
    const head = layout.indexOf('h');
    return {
      x: dx,
      cos: needs.cos && da.mul(a).add(db.mul(b)).sum(head),
      sin:
        needs.sin &&
        db
          .mul(a)
          .sub(da.mul(b))
          .sum(head)
          .mul(backwards ? -1 : 1),
    };
  },
});

/**
 * Rotary position embedding. `cos` and `sin` are `[positions, pairs]`, or `[B, S, pairs]` with each
 * token's own. The first `2 * pairs` of each head's dims are turned, in float32, and the rest pass
 * through.
 */
export function rotary(x: Tensor, cos: Tensor, sin: Tensor, options?: RotaryOptions): Tensor {
  const {
    interleaved = false,
    positions,
    layout = 'bshd',
  } = readOptions('rotary', options, OPTIONS);
  if (floatOperand('rotary', 'cos', cos).ndim === 3 && !positions)
    return rotaryOp({ x, cos, sin, layout, interleaved });

  expectHeads(x, layout);
  const tokens = ofTokens(x.shape, layout);
  const [length, dims] = [tokens[tokens.length - 1], x.shape[x.ndim - 1]];
  const [rows, pairs] = cos.shape;
  if (cos.ndim !== 2 || 2 * pairs > dims || (!positions && rows < length)) {
    throw badArgument(
      'rotary',
      'cos',
      `[${positions ? 'positions' : `${length} or more`}, at most ${dims >> 1}]`,
      cos,
      'SHAPE_MISMATCH',
    );
  }
  expectShape('rotary', 'sin', floatOperand('rotary', 'sin', sin), cos.shape, 'like cos');
  if (positions && !broadcastsTo(positions.shape, tokens))
    expectShape('rotary', 'positions', positions, tokens);
  const rowsOf = (table: Tensor): Tensor =>
    positions ? table.at(positions) : table.narrow(0, 0, length);
  return temporaries(() =>
    rotaryOp({ x, cos: rowsOf(cos), sin: rowsOf(sin), layout, interleaved }),
  );
}
