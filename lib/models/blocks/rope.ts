// Rotary position embedding.
import * as ft from '../..';
import { KINDS, type Json } from '../checks';
import { Settings } from '../settings';
import { ORIGINAL, SCALINGS, type Scaled } from './rope-scaling';

/** Of the two keys that may hold the rotary settings, `transformers` prefers the older. */
export function ropeValues(settings: Settings): Json {
  const older = settings.optional('rope_scaling', KINDS.object) ?? {};
  if (Object.keys(older).length > 0) return older;
  return settings.optional('rope_parameters', KINDS.object) ?? {};
}

/** Turns `[batch, length, heads, headDim]`. */
export type Rotation = (x: ft.Tensor) => ft.Tensor;

export interface RopeOptions {
  values?: Json;
  interleaved?: boolean;
  /** Whether the family honours `partial_rotary_factor`. */
  partial?: boolean;
}

export class Rope {
  readonly #scaled: Scaled;
  readonly #interleaved: boolean;
  /** These are no buffers, since they must stay in float32 whatever the model's dtype. */
  readonly #tables = new Map<ft.Device, ft.Tensor>();

  constructor(settings: Settings, headDim: number, options: RopeOptions = {}) {
    const { values = ropeValues(settings), interleaved = false, partial = false } = options;
    const context = settings.count('max_position_embeddings');
    const rope = new Settings(`${settings.file}, rotary settings`, {
      rope_type: values.type ?? 'default',
      rope_theta: settings.values.rope_theta ?? 10000,
      partial_rotary_factor: settings.values.partial_rotary_factor ?? 1,
      ...values,
      [ORIGINAL]: settings.values[ORIGINAL] ?? values[ORIGINAL] ?? context,
    });
    rope.refuse({ mrope_section: null, full_attention: null, sliding_attention: null });
    if (!partial) rope.refuse({ partial_rotary_factor: 1 });
    const dims = Math.floor(headDim * rope.get('partial_rotary_factor', KINDS.share));
    if (dims % 2 === 1 || dims < 2 || dims > 256)
      throw new ft.FlashtraceError(
        'BAD_FILE',
        `${settings.file}: the rotary dims of a head must be an even number up to 256, but got ${dims}`,
      );
    const theta = rope.get('rope_theta', KINDS.positive);
    const plain = Array.from({ length: dims / 2 }, (_, pair) => theta ** ((-2 * pair) / dims));
    this.#scaled = rope.choose('rope_type', SCALINGS)(plain, rope, context);
    this.#interleaved = interleaved;
  }

  /** The length past which a whole sequence has other frequencies, if there is one. */
  get changesAfter(): number | undefined {
    return this.#scaled.long?.after;
  }

  /** `positions` are `[length]` or `[batch, length]`, and `lengths` broadcast to them. */
  at(positions: ft.Tensor, lengths?: ft.Tensor): Rotation {
    const { gain = 1, long } = this.#scaled;
    const table = this.#tableOn(positions.device);
    let frequencies = table.select(0, 0);
    if (long) {
      const isLong = (lengths ?? positions.max(-1, { keepdim: true }).add(1)).gt(long.after);
      frequencies = ft.where(isLong.unsqueeze(-1), table.select(0, 1), frequencies);
    }
    const angles = positions
      .reshape([-1, positions.shape[positions.ndim - 1], 1])
      .to('float32')
      .mul(frequencies);
    const [cos, sin] = [angles.cos(), angles.sin()].map((wave) =>
      gain === 1 ? wave : wave.mul(gain),
    );
    const options = { interleaved: this.#interleaved };
    return (x) => ft.rotary(x, cos, sin, options);
  }

  #tableOn(device: ft.Device): ft.Tensor {
    const { frequencies, long } = this.#scaled;
    const rows = [[...frequencies], [...(long?.frequencies ?? frequencies)]];
    const table = this.#tables.get(device) ?? ft.keep(ft.tensor(rows, { device }));
    this.#tables.set(device, table);
    return table;
  }
}

/** For families whose full and sliding layers differ. Older files name each one's theta by itself. */
export function ropeByLayerType(
  settings: Settings,
  headDim: number,
  type: 'full_attention' | 'sliding_attention',
  { theta, scaled }: { theta: string; scaled: boolean },
): Rope {
  const byType = new Settings(
    settings.file,
    settings.optional('rope_parameters', KINDS.object) ?? {},
  );
  byType.refuse({ rope_type: null, rope_theta: null });
  const values = {
    rope_theta: settings.get(theta, KINDS.positive),
    ...byType.optional(type, KINDS.object),
    ...(scaled && settings.optional('rope_scaling', KINDS.object)),
  };
  return new Rope(settings, headDim, { values });
}
