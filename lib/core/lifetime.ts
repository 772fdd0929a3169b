// Which scope is to free a tensor.
import { AsyncLocalStorage } from 'node:async_hooks';

export interface Scoped {
  scope: Scope | undefined;
  dispose(): void;
}

export class Scope {
  readonly members = new Set<Scoped>();
  private open = true;

  constructor(private readonly parent: Scope | undefined) {}

  /** A timer started in a scope can outlast it. */
  nearestOpen(): Scope | undefined {
    return this.open ? this : this.parent?.nearestOpen();
  }

  /** Frees the members, but for the `survivors`, which pass to the enclosing scope. */
  close(survivors: Iterable<Scoped>): void {
    this.open = false;
    for (const survivor of survivors)
      if (survivor.scope === this) moveTo(survivor, this.nearestOpen());
    // Two handles that are one tensor share their `scope`, so either may have moved it.
    for (const member of this.members) if (member.scope === this) member.dispose();
  }
}

export function moveTo(member: Scoped, scope: Scope | undefined): void {
  member.scope?.members.delete(member);
  member.scope = scope;
  scope?.members.add(member);
}

// Users' scopes follow `await`. The library's own are synchronous, and skip that machinery's cost.
const following = new AsyncLocalStorage<Scope>();
let synchronous: Scope | undefined;

export function currentScope(): Scope | undefined {
  return (synchronous ?? following.getStore())?.nearestOpen();
}

export function runInScope<T>(scope: Scope, followsAwait: boolean, fn: () => T): T {
  const outer = synchronous;
  synchronous = followsAwait ? undefined : scope;
  try {
    return followsAwait ? following.run(scope, fn) : fn();
  } finally {
    synchronous = outer;
  }
}
