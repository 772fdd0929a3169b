// An op is declared once: its schema, meta function, derivative, effects and kernels.
import type { BackendName } from '../../backend/addon';
import type { Device } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import type { DType, Shape, View } from '../../backend/view';
import type { Check, KINDS } from '../checks';
import type { Tensor } from '../tensor';

type Kind = keyof typeof KINDS;
type TypeOf<K> = K extends `${infer Base}?`
  ? TypeOf<Base> | undefined
  : K extends Kind
    ? TypeOf<(typeof KINDS)[K]>
    : K extends Check<infer T>
      ? T
      : never;

/** Each argument's kind, by name. A trailing `?` makes it optional. */
export type Schema = Readonly<Record<string, Kind | `${Kind}?` | Check<unknown>>>;

export type ArgumentsOf<S extends Schema> = {
  readonly [Name in keyof S as undefined extends TypeOf<S[Name]> ? never : Name]: TypeOf<S[Name]>;
} & {
  readonly [Name in keyof S as undefined extends TypeOf<S[Name]> ? Name : never]?: TypeOf<S[Name]>;
};

type AsView<T> = T extends Tensor ? View : T extends readonly Tensor[] ? readonly View[] : T;
/** Arguments as a graph keeps them: with views in place of tensors. */
export type ViewsOf<A> = { readonly [Name in keyof A]: AsView<A[Name]> };

/** What a meta function says of one output. Without `strides` it is contiguous. */
export interface Spec {
  readonly shape: Shape;
  readonly dtype: DType;
  readonly strides?: Shape;
  /** For a view: where it starts in the storage of the argument that the op `aliases`. */
  readonly offset?: number;
  /** Where it differs from the arguments'. */
  readonly device?: Device;
}

/** One `T` for an op with one output, else an array. */
export type Each<M, T> = M extends readonly Spec[] ? T[] : T;

export type Needs<S> = { readonly [Name in keyof S]?: boolean };

/** An argument, all the outputs, or one of them. */
type Savable<S> = (keyof S & string) | 'out' | `out[${number}]`;

type Gradient = Tensor | false | null | undefined;

/** Runs an op of which some argument is sharded. lib/ops/sharding/rules.ts has their makers. */
export type ShardingRule<Args> = (args: Args, op: Op) => Tensor | Tensor[];

export interface OpDefinition<S extends Schema, M extends Spec | readonly Spec[]> {
  readonly name: string;
  readonly schema: S;
  /** True for a user's op, which may have effects that it does not declare. */
  readonly custom?: boolean;
  /** The tensors and dtypes among its arguments that may be float8, besides what it `aliases`. */
  readonly takesFloat8?: readonly (keyof S & string)[];
  /** Whether some tensors are there only for its derivative, so that a graph need not compute them for it. */
  readonly hasUnreadArguments?: boolean;
  /** Replaces arguments by what the kernel can take (a cast, a dense copy), using ordinary ops. */
  prepare?(args: ArgumentsOf<S>): Partial<ArgumentsOf<S>>;
  /** Checks the arguments and describes the outputs. Eager mode allocates from this too. */
  meta(args: ArgumentsOf<S>): M;
  /** Without one, sharded arguments are refused. */
  readonly sharding?: ShardingRule<ArgumentsOf<S>>;
  /** For a collective. Other ranks wait for it, so a graph may neither drop it nor swap two. */
  readonly ordered?: boolean;
  /** A peer may need what it sends though this rank drops its result, so even a recomputation keeps it. */
  readonly pointToPoint?: boolean;
  /** The native kernels that fill the outputs, the same on every backend. */
  launches?(args: ViewsOf<ArgumentsOf<S>>, out: Each<M, View>): Launch | readonly Launch[];
  /** Or those of one backend. */
  readonly launchesOn?: { readonly [Backend in BackendName]?: Launcher };
  /** Or TypeScript that fills them. */
  readonly kernels?: {
    readonly [Backend in BackendName]?: (args: ArgumentsOf<S>, out: Each<M, Tensor>) => void;
  };
  /** For a view: the argument whose memory the outputs share. */
  readonly aliases?: keyof S & string;
  readonly mutates?: readonly (keyof S & string)[];
  /** The tensors whose values `backward` reads. Of the others it may read only shape and dtype. */
  readonly saves?:
    readonly Savable<S>[] | ((needs: Needs<S>) => readonly (Savable<S> | false | undefined)[]);
  /**
   * The gradients by argument name. Each is summed to its argument's shape and cast to its dtype. With
   * several outputs `grad` is an array, with null for those that got none.
   */
  backward?(
    grad: Each<M, M extends readonly Spec[] ? Tensor | null : Tensor>,
    args: ArgumentsOf<S> & { readonly out: Each<M, Tensor> },
    needs: Needs<S>,
  ): { readonly [Name in keyof S]?: Gradient | readonly Gradient[] };
}

export type Arguments = Readonly<Record<string, unknown>>;

export type Launcher = (
  args: Arguments,
  out: View | readonly View[],
  device: Device,
) => Launch | readonly Launch[];

/** A definition with its types erased, as the dispatcher and the compiler handle it. */
export interface Op {
  readonly name: string;
  readonly schema: Schema;
  /** True for a user's op, which may have effects that it does not declare. */
  readonly custom?: boolean;
  readonly parameters: readonly { name: string; kind: Check<unknown>; optional: boolean }[];
  readonly takesFloat8?: readonly string[];
  readonly hasUnreadArguments?: boolean;
  readonly prepare?: (args: Arguments) => Arguments;
  readonly meta: (args: Arguments) => Spec | readonly Spec[];
  readonly sharding?: ShardingRule<Arguments>;
  readonly ordered?: boolean;
  readonly pointToPoint?: boolean;
  readonly launches?: Launcher;
  readonly launchesOn?: { readonly [Backend in BackendName]?: Launcher };
  readonly kernels?: {
    readonly [Backend in BackendName]?: (args: Arguments, out: Tensor | readonly Tensor[]) => void;
  };
  readonly aliases?: string;
  readonly mutates?: readonly string[];
  readonly saves?: readonly string[] | ((needs: Record<string, boolean>) => readonly unknown[]);
  readonly backward?: (grad: unknown, args: Arguments, needs: Record<string, boolean>) => Arguments;
}

/** Takes its arguments as one object by name, or in the schema's order. */
export interface OpFunction<Args = Arguments, Result = Tensor | Tensor[]> {
  (args: Args): Result;
  (first: Tensor | readonly Tensor[] | Shape | number, ...rest: unknown[]): Result;
  readonly schema: Schema;
}

/**
 * Every op by name, including those from `defineOp`. An op takes its arguments in order, or as one
 * object by name. Attention's two raw ops let you drive the passes yourself, as in ring attention:
 *
 * - `attentionForward({ q, k, v, ...options })` returns `[out, lse, rngState, lseResidual]`, or
 *   with `returnSDmask` `[out, lse, rngState, sDmask, lseResidual]`.
 * - `attentionBackward({ dOut, q, k, v, out, lse, lseResidual, rngState, dLse, ...options })`
 *   returns `[dq, dk, dv, softmaxD]`, and with `biasGrad` the bias's gradient too.
 *
 * They spell paired options as `segmentIdsQ`, `segmentIdsKv`, `cuSeqlensQ`, `cuSeqlensKv`,
 * `descaleQ`, `descaleK` and `descaleV`. `batchOffset` and `headOffset` place a shard in dropout's
 * random stream.
 *
 * | result | dtype and shape, the same on every backend |
 * | --- | --- |
 * | `rngState` | int32 `[4]` with dropout, and `[0]` without |
 * | `lseResidual` | like `lse`: its rounding error in float32, or 0 where it is -∞ |
 * | `softmaxD` | like `lse`: each row's sum of `dOut · out`, minus `dLse` |
 * | `sDmask` | float32 `[B, H, Sq, Sk]`: the probabilities, with the sign bit set where dropped |
 *
 * Without `lseResidual`, `attentionBackward` repeats the forward pass to find it. An `lse` that was
 * merged over more keys is taken to be exact: pass zeros, or the merged residual, to avoid that
 * pass.
 */
export const ops = Object.create(null) as Readonly<Record<string, OpFunction>>;

/** The definition of each function of `ops`. */
export const definitions = new WeakMap<object, Op>();
