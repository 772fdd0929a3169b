// Causal self-attention, over the tokens in hand or over a cache.
import * as ft from '../..';
import { kind, KINDS, listOf, oneOf } from '../checks';
import type { ForwardOptions, Placement } from '../model';
import type { Settings } from '../settings';
import { linear, splitHeads } from './layers';
import type { Rotation } from './rope';

export interface Scoring {
  readonly scale?: number;
  /** How many tokens a query sees, itself among them. */
  readonly window?: number;
  readonly softcap?: number;
  readonly sinks?: ft.Tensor;
  readonly dropout?: number;
}

export type Attend = (q: ft.Tensor, k: ft.Tensor, v: ft.Tensor, scoring: Scoring) => ft.Tensor;

/** What a layer needs besides its input. */
export interface LayerContext {
  readonly attend: Attend;
  readonly rotate: Rotation;
}

export type AttentionLayer = ft.nn.Module & {
  forward(x: ft.Tensor, context: LayerContext): ft.Tensor;
};

export const windowOf = ({ window }: Scoring): [number, number] => [window ? window - 1 : -1, -1];

export type Segments = { q: ft.Tensor; kv: ft.Tensor } | undefined;

/** Padding and packing, as attention's `segmentIds`. `queries` are ids, for their shape. */
export function segmentsOf(
  { attentionMask, segmentIds }: ForwardOptions,
  queries: ft.Tensor,
): Segments {
  if (segmentIds) return { q: segmentIds, kv: segmentIds };
  return attentionMask && { q: ft.onesLike(queries), kv: attentionMask.ne(0).to('int32') };
}

export function causalAttention(segmentIds: Segments): Attend {
  return (q, k, v, scoring) => {
    const { scale, softcap, sinks, dropout } = scoring;
    const window = scoring.window ? windowOf(scoring) : undefined;
    return ft.attention(q, k, v, {
      causal: true,
      window,
      scale,
      softcap,
      sinks,
      dropout,
      segmentIds,
    });
  };
}

/** Whether each layer slides: by `layer_types`, or without it by the family's own rule. */
export function slidingLayers(settings: Settings, rule: (index: number) => boolean): boolean[] {
  const length = settings.layers('num_hidden_layers');
  const types = listOf(oneOf('full_attention', 'sliding_attention'));
  const given = settings.optional(
    'layer_types',
    kind<string[]>(
      `${types.expected}, ${length} in all`,
      (value) => types.test(value) && value.length === length,
    ),
  );
  return Array.from({ length }, (_, index) =>
    given ? given[index] === 'sliding_attention' : rule(index),
  );
}

export interface Heads {
  readonly heads: number;
  readonly kvHeads: number;
  readonly headDim: number;
  /** Of the values, where that is not `headDim`. */
  readonly valueDim?: number;
}

export function headsOf(settings: Settings): Heads {
  const heads = settings.count('num_attention_heads');
  const grouped = settings.optional('num_key_value_heads', KINDS.count) !== undefined;
  return {
    heads,
    kvHeads: grouped ? settings.divisor('num_key_value_heads', 'num_attention_heads') : heads,
    headDim:
      settings.optional('head_dim', KINDS.count) ??
      settings.count('hidden_size') / settings.divisor('num_attention_heads', 'hidden_size'),
  };
}

export interface AttentionOptions extends Omit<Scoring, 'sinks' | 'dropout'> {
  readonly bias?: boolean;
  /** As `bias`, by default. */
  readonly outputBias?: boolean;
  /** Makes the norm of each head of q, and of k. */
  readonly headNorm?: (size: number) => ft.nn.Layer;
  readonly hasSinks?: boolean;
}

export class Attention extends ft.nn.Module {
  q_proj: ft.nn.Layer;
  k_proj: ft.nn.Layer;
  v_proj: ft.nn.Layer;
  o_proj: ft.nn.Layer;
  q_norm?: ft.nn.Layer;
  k_norm?: ft.nn.Layer;
  sinks?: ft.nn.Parameter;
  private readonly headDim: number;
  private readonly dropout: number;

  constructor(
    settings: Settings,
    at: Placement,
    private readonly options: AttentionOptions,
  ) {
    super();
    const { bias = false, outputBias = bias, headNorm, hasSinks } = options;
    const { heads, kvHeads, headDim } = headsOf(settings);
    const width = settings.count('hidden_size');
    this.headDim = headDim;
    this.dropout = settings.rate('attention_dropout');
    this.q_proj = linear(width, heads * headDim, bias, at);
    this.k_proj = linear(width, kvHeads * headDim, bias, at);
    this.v_proj = linear(width, kvHeads * headDim, bias, at);
    this.o_proj = linear(heads * headDim, width, outputBias, at);
    this.q_norm = headNorm?.(headDim);
    this.k_norm = headNorm?.(headDim);
    if (hasSinks) this.sinks = new ft.nn.Parameter(ft.zeros([heads], at));
  }

  forward(x: ft.Tensor, { attend, rotate }: LayerContext): ft.Tensor {
    // Products of one input that follow each other can share a launch.
    const [q, k, v] = [this.q_proj, this.k_proj, this.v_proj].map((projection) =>
      splitHeads(projection.forward(x), this.headDim),
    );
    const turned = (heads: ft.Tensor, norm?: ft.nn.Layer): ft.Tensor =>
      rotate(norm?.forward(heads) ?? heads);
    const { scale, window, softcap } = this.options;
    const dropout = this.dropout > 0 && this.training ? this.dropout : 0;
    const out = attend(turned(q, this.q_norm), turned(k, this.k_norm), v, {
      scale,
      window,
      softcap,
      dropout,
      sinks: this.sinks,
    });
    return this.o_proj.forward(out.flatten(2));
  }
}
