import * as ft from 'flashtrace';
import { expectOneOf } from './config.mjs';

/** Llama 3 slows the long waves by `factor`, leaves the short ones, and blends those between. */
function stretched(frequency, rope) {
  const turns = (rope.original_max_position_embeddings * frequency) / (2 * Math.PI);
  const share = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
  const kept = Math.min(Math.max(share, 0), 1);
  return frequency * (kept + (1 - kept) / rope.factor);
}

const SCALINGS = {
  default: (frequency) => frequency,
  linear: (frequency, { factor }) => frequency / factor,
  llama3: stretched,
};

/** Gives a function that turns `[batch, length, heads, headDim]`, from position 0 or at given ones. */
export function makeRope(config, headDim, device) {
  // Version 5 of transformers gathered these settings in rope_parameters.
  const rope = {
    rope_theta: config.rope_theta ?? 10000,
    ...config.rope_scaling,
    ...config.rope_parameters,
  };
  const type = expectOneOf(
    'rope_type',
    rope.rope_type ?? rope.type ?? 'default',
    Object.keys(SCALINGS),
  );
  const frequencies = Array.from({ length: headDim / 2 }, (_, pair) =>
    SCALINGS[type](rope.rope_theta ** ((-2 * pair) / headDim), rope),
  );
  const [cos, sin] = ft.scope(() => {
    const places = ft.arange(config.max_position_embeddings, { dtype: 'float32', device });
    const angles = places.unsqueeze(1).mul(ft.tensor(frequencies, { device }));
    return [ft.keep(angles.cos()), ft.keep(angles.sin())];
  });
  return (x, positions) => ft.rotary(x, cos, sin, { positions });
}
