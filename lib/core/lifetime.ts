// Which scope is to free a tensor.
import { AsyncLocalStorage } from 'node:async_hooks';

export interface Scoped {
  scope: Scope | undefined;
  /** Its index among that scope's members. */
  place: number;
  dispose(): void;
}

export class Scope {
  members: Scoped[] = [];
  private open = true;

  /** One that `isUsers` comes from `ft.scope`, and not from the library's own code. */
  constructor(
    readonly parent: Scope | undefined,
    readonly isUsers = false,
  ) {}

  /** A timer started in a scope can outlast it. */
  nearestOpen(): Scope | undefined {
    return this.open ? this : this.parent?.nearestOpen();
  }

  /** Frees the members, but for the `survivors`, which pass to the enclosing scope. */
  close(survivors: readonly Scoped[]): void {
    this.open = false;
    for (const survivor of survivors)
      if (survivor.scope === this) moveTo(survivor, this.nearestOpen());
    for (let member; (member = this.members.at(-1));) {
      moveTo(member, undefined);
      member.dispose();
    }
  }

  /** Gives the members, which then belong to no scope. */
  takeMembers(): Scoped[] {
    const { members } = this;
    this.members = [];
    for (const member of members) member.scope = undefined;
    return members;
  }
}

export function moveTo(member: Scoped, scope: Scope | undefined): void {
  const last = member.scope?.members.pop();
  if (last && last !== member) (member.scope as Scope).members[(last.place = member.place)] = last;
  member.scope = scope;
  if (scope) member.place = scope.members.push(member) - 1;
}

// Users' scopes follow `await`. The library's own are synchronous, and skip that machinery's cost.
const following = new AsyncLocalStorage<Scope>();
let synchronous: Scope | undefined;

export function currentScope(): Scope | undefined {
  return (synchronous ?? following.getStore())?.nearestOpen();
}

export function runInScope<T>(scope: Scope | undefined, followsAwait: boolean, fn: () => T): T {
  const outer = synchronous;
  synchronous = followsAwait ? undefined : scope;
  try {
    return followsAwait && scope ? following.run(scope, fn) : fn();
  } finally {
    synchronous = outer;
  }
}
