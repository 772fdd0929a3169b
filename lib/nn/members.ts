// Finding the modules, parameters and buffers under a module, and naming them by dotted path.
import { isPlainObject } from '../core/checks';
import { Tensor } from '../core/tensor';

/** What this file and its users need of a `Module`. */
export interface AnyModule {
  peekTraining(): boolean;
  modules(): AnyModule[];
}

export interface Member {
  readonly name: string;
  readonly member: AnyModule | Tensor;
  /** Whether its path leads through a set, a symbol, a map's key or another class's instance. */
  readonly isIndirect: boolean;
}

type Kind = 'module' | 'tensor' | 'optimizer';

const kinds = new WeakMap<object, Kind>();
let registrations = 0;

/** Called by the constructors. An optimizer refers to parameters that are not its own. */
export function registerKind(made: object, kind: Kind): void {
  kinds.set(made, kind);
  registrations += 1;
}

export const isModule = (value: unknown): value is AnyModule =>
  kinds.get(value as object) === 'module';

const isObject = (value: unknown): value is object => typeof value === 'object' && value !== null;

function mayHoldMembers(value: unknown): value is object {
  if (!isObject(value) || ArrayBuffer.isView(value)) return false;
  return !(value instanceof Tensor) || kinds.has(value);
}

type Name = string | number;

const join = (path: string, name: Name): string => `${path}${path && '.'}${name}`;

/** A container with more values than this is taken for data, and its search is cached. */
const LARGE = 1000;

/** A map's keys as names, or their positions where two keys print alike, as objects do. */
function namesOfKeys(map: ReadonlyMap<unknown, unknown>): Name[] {
  const names = Array.from(map.keys(), (key) =>
    isObject(key) && !('toString' in key) ? '' : String(key),
  );
  return new Set(names).size === names.length ? names : [...names.keys()];
}

function eachChild(value: object, visit: (name: Name, child: unknown) => void): void {
  if (value instanceof Map) {
    const values: unknown[] = [...value.values()];
    namesOfKeys(value).forEach((name, i) => visit(name, values[i]));
    const keys = [...value.keys()].filter(isObject);
    if (keys.length > 0) visit('keys', new Set(keys));
  } else if (value instanceof Set) [...value].forEach((child, i) => visit(i, child));
  else if (Array.isArray(value) && value.length > LARGE)
    value.forEach((child, i) => visit(i, child));
  else {
    // Another class's getters may do anything.
    const callsGetters = isModule(value) || isPlainObject(value);
    for (const name of Object.keys(value)) {
      visit(
        name,
        callsGetters
          ? Reflect.get(value, name)
          : Object.getOwnPropertyDescriptor(value, name)?.value,
      );
    }
  }
}

interface Place {
  readonly path: string;
  readonly value: object;
}

/** Cached searches of large containers. Each is valid until another module, member or optimizer is made. */
const searched = new WeakMap<object, { registrations: number; found: Place[] }>();

/** The nearest members and optimizers under `root`, each once. A loop, since data can be deep. */
function search(root: object): Place[] {
  const earlier = searched.get(root);
  if (earlier?.registrations === registrations) return earlier.found;
  const found: Place[] = [];
  const links = new Map<object, [parent: object, name: Name] | undefined>([[root, undefined]]);
  let visits = 0;
  for (const value of links.keys()) {
    if (kinds.has(value)) {
      const names = [];
      for (let link = links.get(value); link; link = links.get(link[0])) names.push(link[1]);
      found.push({ path: names.reverse().join('.'), value });
      continue;
    }
    eachChild(value, (name, child) => {
      visits += 1;
      if (mayHoldMembers(child) && !links.has(child)) links.set(child, [value, name]);
    });
  }
  if (visits > LARGE) searched.set(root, { registrations, found });
  return found;
}

/** The members along direct paths: through modules, arrays, maps and plain objects. */
class Walk {
  /** A tied one comes once for each path. */
  readonly members: Omit<Member, 'isIndirect'>[] = [];
  /** The other objects that have members under them. */
  readonly helpers: Place[] = [];

  /** It does not enter `closed`. */
  constructor(
    { path, value }: Place,
    private readonly closed = new Set<object>(),
  ) {
    this.follow(path, value);
  }

  private follow(path: string, value: object): void {
    const kind = kinds.get(value);
    if (kind === 'optimizer' || this.closed.has(value)) return;
    if (kind) this.members.push({ name: path, member: value as Member['member'] });
    if (kind === 'tensor' || (!kind && search(value).length === 0)) return;
    if (!(kind || value instanceof Map || Array.isArray(value) || isPlainObject(value)))
      return void this.helpers.push({ path, value });

    this.closed.add(value);
    eachChild(value, (name, child) => {
      if (mayHoldMembers(child)) this.follow(join(path, name), child);
    });
    this.closed.delete(value);
    for (const symbol of Object.getOwnPropertySymbols(value)) {
      const field = Object.getOwnPropertyDescriptor(value, symbol);
      if (field?.enumerable && mayHoldMembers(field.value))
        this.helpers.push({ path: join(path, symbol.description ?? ''), value: field.value });
    }
  }
}

/**
 * Whether a helper is the module's owner, such as a trainer, whose other models are not the module's:
 * it refers back to the module, and has an optimizer, or a second model that refers to it.
 */
function isOwner(helper: object, contents: readonly Place[], root: AnyModule): boolean {
  if (!contents.some(({ value }) => value === root)) return false;
  return contents.some(({ value }) =>
    isModule(value)
      ? value !== root && Object.values(value).includes(helper)
      : kinds.get(value) === 'optimizer',
  );
}

/** Whether a module that a helper refers to holds `root`. A set is taken to hold only children. */
function isParent(value: object, helper: object, root: AnyModule): boolean {
  if (!isModule(value) || helper instanceof Set) return false;
  return new Walk({ path: '', value }).members.some(({ member }) => member === root);
}

/** The members along direct paths, `root` first, and then those that only other objects lead to. */
export function membersOf(root: AnyModule): Member[] {
  const { members: direct, helpers } = new Walk({ path: '', value: root });
  const members = direct.map(({ name, member }) => ({ name, member, isIndirect: false }));
  if (helpers.length === 0) return members;

  const seen = new Set<object>(members.map(({ member }) => member));
  for (const helper of helpers) {
    const contents = search(helper.value);
    if (isOwner(helper.value, contents, root)) continue;
    for (const { path, value } of contents) {
      if (seen.has(value) || isParent(value, helper.value, root)) continue;
      const walk = new Walk({ path: path ? join(helper.path, path) : helper.path, value }, seen);
      for (const { name, member } of walk.members) {
        members.push({ name, member, isIndirect: true });
        seen.add(member);
      }
      helpers.push(...walk.helpers);
    }
  }
  return members;
}

/** Whether `target` is among `values`, or a member of anything in them. */
export function isFoundIn(values: readonly unknown[], target: object): boolean {
  return values
    .filter(mayHoldMembers)
    .some((value) =>
      search(value).some(
        (place) =>
          place.value === target ||
          (isModule(place.value) && membersOf(place.value).some(({ member }) => member === target)),
      ),
    );
}
