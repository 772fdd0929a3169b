// What a call compares with a recording, as a flat list. This is written for each op of each call, so one
// list is filled again and again, and nothing is allocated.
import type { Tensor } from '../../core/tensor';
import type { Bindings } from './bindings';

export class Key {
  private readonly tokens: unknown[] = [];
  private length = 0;

  clear(): this {
    this.length = 0;
    return this;
  }

  add(token: unknown): void {
    this.tokens[this.length++] = token;
  }

  /** Which storage it shows, and from where. */
  addPlace(tensor: Tensor, bindings: Bindings): void {
    this.add(bindings.slotOf(tensor));
    this.add(bindings.offsetOf(tensor));
  }

  equals(tokens: readonly unknown[]): boolean {
    if (tokens.length !== this.length) return false;
    for (let i = 0; i < tokens.length; i++) if (tokens[i] !== this.tokens[i]) return false;
    return true;
  }

  copy(): unknown[] {
    return this.tokens.slice(0, this.length);
  }
}
