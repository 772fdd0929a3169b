// The signatures of one op's recent calls, by all that its checks, `prepare` and `meta` may depend on.
import { exactness, mode } from '../mode';
import { Tensor } from '../tensor';
import { tensorsOf, valueKeyOf } from './arguments';
import type { Arguments, Op } from './registry';
import type { Signature } from './signature';

/** Past this many the cache starts again. */
const MAX_ENTRIES = 1024;

interface Entry {
  readonly tokens: readonly unknown[];
  readonly signature: Signature;
  /** For each of the signature's inputs, its place among the call's tensors, unless the orders agree. */
  readonly order: readonly number[] | undefined;
  /** Another with the same hash. */
  readonly next: Entry | undefined;
}

// The key of the call at hand. Nothing that runs while it is written calls an op.
const tokens: unknown[] = [];
let length = 0;
let hash = 0;

function addNumber(value: number): void {
  tokens[length++] = value;
  hash = (Math.imul(hash, 31) + (value | 0) + (((value * 65537) % 1e9) | 0)) & 0x3fffffff;
}

/** False for a value that cannot be compared, or that the checks must see. */
function addValue(value: unknown, tensors: Tensor[]): boolean {
  if (typeof value === 'number') addNumber(value);
  else if (typeof value !== 'object' || value === null) tokens[length++] = value;
  else if (value instanceof Tensor) {
    const { storage } = value;
    if (value.disposed || value.sharding || storage.fake) return false;
    const sharesMemory = tensors.length > 0 && tensors[0].storage === storage;
    const flags = (value.requiresGrad ? 1 : 0) + (storage.isCopy ? 2 : 0) + (sharesMemory ? 4 : 0);
    tokens[length++] = Tensor;
    addNumber(8 * value.type.id + flags);
    tensors.push(value);
  } else if (Array.isArray(value)) {
    tokens[length++] = Array;
    addNumber(value.length);
    for (let i = 0; i < value.length; i++)
      if (Array.isArray(value[i]) || !addValue(value[i], tensors)) return false;
  } else {
    tokens[length++] = value.constructor;
    return (tokens[length++] = valueKeyOf(value)) !== undefined;
  }
  return true;
}

function writeKey(args: Arguments, isPrepared: boolean, tensors: Tensor[]): boolean {
  length = hash = 0;
  tokens[length++] = mode.autocast;
  tokens[length++] = exactness();
  addNumber(4 * mode.revision + (mode.grad ? 2 : 0) + (isPrepared ? 1 : 0));
  for (const name in args) {
    const value = args[name];
    if (value === undefined) continue;
    tokens[length++] = name;
    if (!addValue(value, tensors)) return false;
  }
  return true;
}

function isKey(other: readonly unknown[]): boolean {
  if (other.length !== length) return false;
  for (let i = 0; i < length; i++) if (!Object.is(other[i], tokens[i])) return false;
  return true;
}

export class SignatureCache {
  private readonly entries = new Map<number, Entry>();
  private count = 0;

  constructor(private readonly op: Op) {}

  /** Also puts the call's tensors in `inputs`, in the signature's order. */
  find(args: Arguments, isPrepared: boolean, inputs: Tensor[]): Signature | undefined {
    if (this.count === 0 || !writeKey(args, isPrepared, inputs)) return undefined;
    let entry = this.entries.get(hash);
    while (entry && !isKey(entry.tokens)) entry = entry.next;
    if (entry?.order) {
      const given = inputs.slice();
      entry.order.forEach((place, i) => (inputs[i] = given[place]));
    }
    return entry?.signature;
  }

  add(args: Arguments, isPrepared: boolean, signature: Signature): void {
    // A user's meta function may read any state, and a collective's reads the job's.
    if (this.op.custom || this.op.ordered) return;
    const tensors: Tensor[] = [];
    if (!writeKey(args, isPrepared, tensors)) return;
    // Whether a target must be copied first depends on how exactly it overlaps its operand.
    const overlaps = tensors.some(({ storage }, i) => i > 0 && storage === tensors[0].storage);
    if (overlaps && signature.mutated.length > 0 && !isPrepared) return;
    if (++this.count > MAX_ENTRIES) {
      this.entries.clear();
      this.count = 1;
    }
    const places = new Map(tensorsOf(args).map(({ name, index }, i) => [`${name} ${index}`, i]));
    const order = signature.inputs.map(
      ({ name, index }) => places.get(`${name} ${index}`) as number,
    );
    this.entries.set(hash, {
      tokens: tokens.slice(0, length),
      signature,
      order: order.every((place, i) => place === i) ? undefined : order,
      next: this.entries.get(hash),
    });
  }
}
