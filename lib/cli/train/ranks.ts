// `flashtrace train` as one of several processes. They split each batch, and rank 0 speaks for all.
import * as ft from '../..';
import { rankInfoOf } from '../../backend/world/launcher';
import { exchange } from '../../distributed/exchange';
import { joinQuietly } from '../ranks';
import { UsageError } from '../usage';

/** The device that this process is to use, and the mesh if there are others. */
export function joinRanks(device: ft.Device, batch: number): { device: ft.Device; mesh?: ft.Mesh } {
  const { size } = rankInfoOf(process.env);
  if (size === 1) return { device };
  if (batch % size !== 0)
    throw new UsageError(`--batch must be a multiple of the ${size} ranks, but got ${batch}`);
  return { device: joinQuietly(device).device, mesh: ft.mesh({ data: size }) };
}

/** Asking the others stalls a GPU, so it is not done at every step. */
const STEPS_BETWEEN_VOTES = 16;

/** A signal reaches the ranks at different steps, or only one of them, and all must stop at the same. */
export function agreedExitCode(own: number, done: number): number {
  if (done % STEPS_BETWEEN_VOTES !== 0) return 0;
  return Math.max(...exchange(Int32Array.of(own)));
}
