import { attention } from '../attention/attention';
import { badArgument } from '../backend/errors';
import { expect, expectShape, expectTensor, KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { PLACEMENT, type Placement } from '../ops/layout/copies';
import { where } from '../ops/pointwise/binary';
import { linear } from '../ops/products/matmul';
import { DROPOUT_P } from '../ops/random/dropout';
import { xavierUniform_, zeros_ } from './init';
import { Linear, makeParameter } from './layers';
import { Module } from './module';
import type { Parameter } from './parameter';

export interface MultiheadAttentionOptions extends Placement {
  bias?: boolean;
  /** Inputs are `[batch, length, embedDim]`, and not `[length, batch, embedDim]`. */
  batchFirst?: boolean;
  /** On the attention weights, in training. */
  dropout?: number;
}

/** As in PyTorch, a float mask is added, and a bool one hides where it is true. */
export interface MultiheadAttentionMasks {
  /** `[queries, keys]` or `[batch * numHeads, queries, keys]` */
  attnMask?: Tensor;
  /** `[batch, keys]` */
  keyPaddingMask?: Tensor;
  isCausal?: boolean;
}

const MASKS = { attnMask: KINDS.tensor, keyPaddingMask: KINDS.tensor, isCausal: KINDS.boolean };
const WHERE = 'MultiheadAttention';

/**
 * PyTorch's layer, with the same parameters, masks and `batchFirst` default. It returns only the
 * output, since the attention weights are never stored.
 */
export class MultiheadAttention extends Module {
  readonly batchFirst: boolean;
  readonly dropout: number;
  /** The projections of queries, keys and values, stacked: `[3 * embedDim, embedDim]`. */
  inProjWeight: Parameter;
  inProjBias: Parameter | null;
  outProj: Linear;

  constructor(
    readonly embedDim: number,
    readonly numHeads: number,
    options?: MultiheadAttentionOptions,
  ) {
    super();
    const {
      bias = true,
      batchFirst = false,
      dropout = 0,
      ...placement
    } = readOptions(WHERE, options, {
      bias: KINDS.boolean,
      batchFirst: KINDS.boolean,
      dropout: DROPOUT_P,
      ...PLACEMENT,
    });
    if (
      expect(WHERE, 'embedDim', embedDim, KINDS.count) %
        expect(WHERE, 'numHeads', numHeads, KINDS.count) !==
      0
    ) {
      throw badArgument(WHERE, 'numHeads', `a divisor of embedDim, ${embedDim}`, numHeads);
    }
    this.batchFirst = batchFirst;
    this.dropout = dropout;
    this.inProjWeight = makeParameter(WHERE, [3 * embedDim, embedDim], placement, xavierUniform_);
    this.inProjBias = bias ? makeParameter(WHERE, [3 * embedDim], placement, zeros_) : null;
    this.outProj = new Linear(embedDim, embedDim, { bias, ...placement });
    if (this.outProj.bias) zeros_(this.outProj.bias);
  }

  forward(query: Tensor, key = query, value = key, options?: MultiheadAttentionMasks): Tensor {
    const masks = readOptions(WHERE, options, MASKS);
    for (const [name, input] of Object.entries({ query, key, value })) {
      if (expectTensor(WHERE, name, input).ndim === 3 && input.shape[2] === this.embedDim) continue;
      throw badArgument(
        WHERE,
        name,
        `[${this.batchFirst ? 'batch, length' : 'length, batch'}, ${this.embedDim}]`,
        input,
        'SHAPE_MISMATCH',
      );
    }
    const batchMajor = (x: Tensor): Tensor => (this.batchFirst ? x : x.transpose(0, 1));
    return temporaries(() => {
      const [q, k, v] = this.project([query, key, value]).map((x) =>
        batchMajor(x.view([...x.shape.slice(0, 2), this.numHeads, this.embedDim / this.numHeads])),
      );
      const attended = attention(q, k, v, {
        bias: this.biasOf(masks, q.shape[0], q.shape[1], k.shape[1]),
        causal: masks.isCausal && 'top-left',
        dropout: this.training ? this.dropout : 0,
      });
      return this.outProj.forward(batchMajor(attended).flatten(2));
    });
  }

  private biasOf(
    { attnMask, keyPaddingMask }: MultiheadAttentionMasks,
    batch: number,
    queries: number,
    keys: number,
  ): Tensor | undefined {
    const terms: Tensor[] = [];
    if (attnMask) {
      const perHead = attnMask.ndim === 3;
      expectShape(WHERE, 'attnMask', attnMask, [
        ...(perHead ? [batch * this.numHeads] : []),
        queries,
        keys,
      ]);
      terms.push(perHead ? attnMask.view([batch, this.numHeads, queries, keys]) : attnMask);
    }
    if (keyPaddingMask) {
      expectShape(WHERE, 'keyPaddingMask', keyPaddingMask, [batch, keys]);
      terms.push(keyPaddingMask.view([batch, 1, 1, keys]));
    }
    const [first, second] = terms.map((mask) =>
      mask.dtype === 'bool' ? where(mask, -Infinity, 0) : mask,
    );
    return terms.length === 2 ? first.add(second) : terms.length === 1 ? first : undefined;
  }

  private project(inputs: readonly Tensor[]): Tensor[] {
    const { inProjWeight: weight, inProjBias: bias, embedDim } = this;
    if (inputs.every((input) => input === inputs[0]))
      return linear(inputs[0], weight, bias).split(embedDim, -1);
    const [weights, biases] = [weight.split(embedDim), bias?.split(embedDim)];
    return inputs.map((input, i) => linear(input, weights[i], biases?.[i]));
  }
}
