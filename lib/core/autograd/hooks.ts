// Users' functions that see a tensor's gradient during a backward pass, and may replace it.
import { badArgument } from '../../backend/errors';
import type { Sharding } from '../../backend/world/mesh';
import { expectDtype, expectShape } from '../checks';
import { runInScope, type Scope } from '../lifetime';
import { expectSyncFunction, expectSyncResult } from '../mode';
import { localOf, wholeOf } from '../shards';
import { defineMethods, Tensor, type Source } from '../tensor';
import { isLeaf } from './history';
import { expectCurrentHistory } from './record';

/** A result that is a tensor takes the gradient's place. */
export type GradientHook = (grad: Tensor) => unknown;

interface Registration {
  readonly hook: GradientHook;
  readonly sharding: Sharding | undefined;
}

const registrations = new WeakMap<Source, Set<Registration>>();

/** Until one is registered, a backward pass looks for no hook. */
export const hooks = { exist: false };

export function hasHooks(source: Source): boolean {
  return registrations.has(source);
}

/** What the hooks leave of `grad`, as a new handle. What they make belongs to the caller's `scope`. */
export function afterHooks(source: Source, grad: Tensor, scope: Scope | undefined): Tensor {
  const where = 'a gradient hook';
  let current = grad;
  for (const registration of [...(registrations.get(source) ?? [])]) {
    const { sharding } = isLeaf(source) ? source : registration;
    const result = runInScope(scope, false, () => {
      // A copy, since other gradients may share its memory.
      const given = sharding ? wholeOf(current.clone(), sharding) : current.clone();
      const returned = expectSyncResult(where, registration.hook(given));
      if (!(returned instanceof Tensor)) return given;
      expectShape(where, 'the result', returned, given.shape, 'like the gradient');
      expectDtype(where, 'the result', returned, given.dtype, 'the gradient');
      if (returned.summary() === given.summary()) return returned;
      throw badArgument(where, 'the result', `a ${given.summary()}`, returned, 'DEVICE_MISMATCH');
    });
    current = sharding ? localOf(result) : result;
  }
  return current.expand(current.shape);
}

declare module '../tensor' {
  interface Tensor {
    /**
     * Calls `hook` with this tensor's whole gradient in each `backward` and `grad`, until
     * `remove()` is called on the result. A tensor that the hook returns replaces the gradient. A
     * leaf's hooks run at the end of the pass, before its `grad` is added to.
     */
    registerHook(hook: GradientHook): { remove(): void };
  }
}

defineMethods({
  registerHook(hook) {
    expectSyncFunction('registerHook', hook);
    this.expectUsable('registerHook', 'the tensor');
    expectCurrentHistory('registerHook', 'the tensor', this);
    if (!this.requiresGrad)
      throw badArgument(
        'registerHook',
        'the tensor',
        'one that has requiresGrad',
        this,
        'AUTOGRAD',
      );
    const [source, registration] = [this.source(), { hook, sharding: this.sharding }];
    const all = registrations.get(source) ?? new Set();
    registrations.set(source, all.add(registration));
    hooks.exist = true;
    return {
      remove() {
        if (all.delete(registration) && all.size === 0) registrations.delete(source);
      },
    };
  },
});
