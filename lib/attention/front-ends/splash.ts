// Splash Attention: [batch, heads, length, headDim], a scale of 1, and masks aligned top-left.
import { badArgument } from '../../backend/errors';
import type { Mesh, PartitionSpec } from '../../backend/world/mesh';
import { VALUE_KEY } from '../../core/dispatch/arguments';
import { check, isPlainObject, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import {
  impliedMesh,
  MESH,
  mesh,
  PARTITION_SPEC,
  readSpec,
  resharded,
} from '../../ops/sharding/marks';
import { PAIR, type TensorPair } from '../attention';
import { attend } from '../forward';
import { SOFTCAP } from '../problem';
import { partitioned } from '../sharding';
import { readQkv } from './shared';

export interface SplashSettings {
  /** Hints, which the kernels do not need: they choose their own tiles. */
  readonly blockQ?: number;
  readonly blockKv?: number;
  /** A query sees the keys at most this far from it. */
  readonly slideWindowSize?: number | null;
  /** What the two specs refer to. By default the mesh of q, k and v, or else the global one. */
  readonly mesh?: Mesh;
  readonly qkvPartitionSpec?: PartitionSpec;
  readonly segmentIdsPartitionSpec?: PartitionSpec;
}

/** With the mesh as its shape. */
export type SplashJson = Omit<SplashSettings, 'mesh'> & { readonly mesh?: Mesh['shape'] };

type Tiling = Required<Pick<SplashSettings, 'blockQ' | 'blockKv' | 'slideWindowSize'>>;

function frozen(spec: PartitionSpec): PartitionSpec {
  return Object.freeze(structuredClone(spec).map((entry) => entry && Object.freeze(entry)));
}

const SETTINGS = {
  blockQ: KINDS.count,
  blockKv: KINDS.count,
  slideWindowSize: check<number | null>(
    'null or a whole number, 0 or more',
    (value) => value === null || KINDS.size.test(value),
  ),
  mesh: MESH,
  qkvPartitionSpec: PARTITION_SPEC,
  segmentIdsPartitionSpec: PARTITION_SPEC,
};

/** A value: immutable, and equal ones share a compiled function's trace. */
export class SplashAttentionConfig implements SplashSettings {
  readonly blockQ: number;
  readonly blockKv: number;
  readonly slideWindowSize: number | null;
  declare readonly mesh?: Mesh;
  declare readonly qkvPartitionSpec?: PartitionSpec;
  declare readonly segmentIdsPartitionSpec?: PartitionSpec;

  constructor(settings?: SplashSettings) {
    const read = readOptions('SplashAttentionConfig', settings, SETTINGS);
    this.blockQ = read.blockQ ?? 2048;
    this.blockKv = read.blockKv ?? 2048;
    this.slideWindowSize = read.slideWindowSize ?? null;
    if (read.mesh) this.mesh = read.mesh;
    if (read.qkvPartitionSpec) this.qkvPartitionSpec = frozen(read.qkvPartitionSpec);
    if (read.segmentIdsPartitionSpec)
      this.segmentIdsPartitionSpec = frozen(read.segmentIdsPartitionSpec);
    Object.freeze(this);
  }

  /** From what `toJSON` gave, or from its text. */
  static fromJSON(json: SplashJson | SplashSettings | string): SplashAttentionConfig {
    const parse = (text: string): unknown => {
      try {
        return JSON.parse(text);
      } catch {
        return undefined;
      }
    };
    const settings = typeof json === 'string' ? parse(json) : json;
    if (isPlainObject(settings)) {
      const axes = isPlainObject(settings.mesh) && (settings.mesh as Mesh['shape']);
      return new SplashAttentionConfig(axes ? { ...settings, mesh: mesh(axes) } : settings);
    }
    throw badArgument(
      'SplashAttentionConfig.fromJSON',
      'json',
      'what toJSON() gave, or its text',
      json,
    );
  }

  toJSON(): SplashJson & Tiling {
    const { mesh, ...settings }: SplashSettings & Tiling = this;
    return { ...settings, ...(mesh && { mesh: mesh.toJSON() }) };
  }

  equals(other: unknown): boolean {
    return other instanceof SplashAttentionConfig && this[VALUE_KEY]() === other[VALUE_KEY]();
  }

  /** @internal */
  [VALUE_KEY](): string {
    return `SplashAttentionConfig ${JSON.stringify(this)}`;
  }
}

export interface SplashOptions {
  /** int32 `[batch, length]` for both queries and keys, or one for each. */
  segmentIds?: Tensor | TensorPair | readonly [Tensor, Tensor];
  /** True by default. */
  causal?: boolean;
  softcap?: number;
}

const WHERE = 'splashAttention';
const OPTIONS = {
  segmentIds: check<Required<SplashOptions>['segmentIds']>(
    'a tensor, or a pair of them',
    (value) =>
      value instanceof Tensor ||
      PAIR.test(value) ||
      (KINDS.tensors.test(value) && value.length === 2),
  ),
  causal: KINDS.boolean,
  softcap: SOFTCAP,
};

function asPair(ids: Required<SplashOptions>['segmentIds']): TensorPair {
  return ids instanceof Tensor
    ? { q: ids, kv: ids }
    : PAIR.test(ids)
      ? ids
      : { q: ids[0], kv: ids[1] };
}

/**
 * JAX's Splash Attention, for tensors of shape `[batch, heads, length, headDim]`. It is causal by
 * default, with the first query aligned to the first key. It does not scale the scores, so scale q
 * beforehand.
 */
export function splashAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  config: SplashAttentionConfig,
  options?: SplashOptions,
): Tensor {
  const { segmentIds, causal = true, softcap } = readOptions(WHERE, options, OPTIONS);
  if (!(config instanceof SplashAttentionConfig))
    throw badArgument(WHERE, 'config', 'a SplashAttentionConfig', config);
  return temporaries(() => {
    const { qkvPartitionSpec: spec, segmentIdsPartitionSpec: idsSpec } = config;
    const whole = readQkv(WHERE, { q, k, v }, 'bhsd');
    const ready = spec
      ? partitioned(WHERE, 'qkvPartitionSpec', whole, spec, 'bhsd', config.mesh)
      : whole;
    const split = (ids: Tensor | undefined): Tensor | undefined => {
      if (!ids || !idsSpec) return ids;
      const over = config.mesh ?? impliedMesh(WHERE, [ready.q]);
      return resharded(
        WHERE,
        'segmentIds',
        ids,
        readSpec(WHERE, 'segmentIdsPartitionSpec', idsSpec, over, ids.ndim),
      );
    };
    const reach = config.slideWindowSize ?? -1;
    const ids = segmentIds && asPair(segmentIds);
    return attend({
      ...{
        ...ready,
        layout: 'bhsd',
        scale: 1,
        softcap,
        causal,
        window: [reach, reach],
        topLeft: true,
      },
      ...{ segmentIdsQ: split(ids?.q), segmentIdsKv: split(ids?.kv) },
    })[0];
  });
}
