// Ops that are given by a body in the language of lib/ir/trace.ts, and need no kernel of their own.
import type { DType, View } from '../../backend/view';
import { tensorsOf } from '../../core/dispatch/arguments';
import { register } from '../../core/dispatch/dispatch';
import type {
  ArgumentsOf,
  OpDefinition,
  OpFunction,
  Schema,
  Spec,
  ViewsOf,
} from '../../core/dispatch/registry';
import { holdsFloats } from '../../core/dtype';
import type { Tensor } from '../../core/tensor';
import { eachElement, eachPoint } from '../../ir/launch';
import { float, store, type Point, type Scalar, type Term } from '../../ir/trace';
import { elementwise } from '../sharding/rules';
import { commonShape } from './elementwise';

type Definition<S extends Schema> = Omit<OpDefinition<S, Spec>, 'launches'>;

/** An op whose `body` gives the element of its result `at` a point. */
export function registerBody<const S extends Schema>({
  body,
  ...definition
}: Definition<S> & {
  readonly body: (args: ViewsOf<ArgumentsOf<S>>, at: Point) => Term;
}): OpFunction<ArgumentsOf<S>, Tensor> {
  return register<S, Spec>({
    ...definition,
    launches: (args, out) => eachPoint(out.shape, (at) => store(out, at, body(args, at))),
  });
}

type ScalarsOf<A> = { readonly [Name in keyof A]: A[Name] extends Tensor ? Scalar : A[Name] };

/** An op whose `body` gets an element of each tensor. They broadcast, and are floats if the result is. */
export function registerPointwise<const S extends Schema>({
  body,
  dtype,
  ...definition
}: Omit<Definition<S>, 'meta'> & {
  /** Checks the arguments, and gives the result's dtype. */
  readonly dtype: (args: ArgumentsOf<S>) => DType;
  readonly body: (args: ScalarsOf<ArgumentsOf<S>>) => Term;
}): OpFunction<ArgumentsOf<S>, Tensor> {
  const names = Object.keys(definition.schema).filter((key) => definition.schema[key] === 'tensor');
  return register<S, Spec>({
    ...definition,
    meta(args) {
      const tensors = tensorsOf(args).map(({ tensor }) => tensor);
      return { dtype: dtype(args), shape: commonShape(definition.name, tensors) };
    },
    sharding: elementwise,
    launches(args, out) {
      const inputs = names.map((name) => (args as Record<string, View>)[name]);
      return eachElement(out, inputs, (...values) => {
        const scalars = holdsFloats(out.dtype) ? values.map(float) : values;
        const named = Object.fromEntries(names.map((name, i) => [name, scalars[i]]));
        return body({ ...args, ...named } as ScalarsOf<ArgumentsOf<S>>);
      });
    },
  });
}
