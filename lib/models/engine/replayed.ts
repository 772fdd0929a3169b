// A decoding step is so short that a GPU would wait for its JavaScript. So a call like the last one only
// gets new numbers from the host, and has its kernels launched again.
import * as ft from '../..';
import type { Packed } from './upload';

interface Last<Args> {
  readonly layout: string;
  readonly args: Args;
  readonly inputs: ft.Tensor;
  readonly capture: ft.Capture<ft.Tensor>;
}

/** A compiled function whose ops depend only on its arguments, and on the shapes of its arrays. */
export class Replayed<Name extends string, Args extends unknown[]> {
  #last: Last<Args> | undefined;

  constructor(readonly compiled: (arrays: Record<Name, ft.Tensor>, ...args: Args) => ft.Tensor) {}

  /** A replay gives the same tensor as before, with new values. */
  run(packed: Packed<Name>, ...args: Args): ft.Tensor {
    const [{ layout, whole }, last] = [packed, this.#last];
    if (last?.layout === layout && args.every((arg, i) => arg === last.args[i])) {
      last.inputs.copy_(whole);
      if (last.capture.replay()) return last.capture.result;
    }
    this.forget();
    const capture = ft.capture(this.compiled, packed.views(), ...args);
    this.#last = { layout, args, inputs: ft.keep(whole), capture };
    return ft.keep(capture.result);
  }

  forget(): void {
    const last = this.#last;
    this.#last = undefined;
    for (const part of last ? [last.inputs, last.capture.result, last.capture] : []) part.dispose();
  }
}
