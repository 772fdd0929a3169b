// Drawing classes in proportion to their weights.
import { badArgument } from '../../backend/errors';
import {
  expect,
  expectDtype,
  expectFloating,
  expectTensor,
  KINDS,
  readOptions,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { where } from '../pointwise/binary';
import { elementwise } from '../sharding/rules';
import { commonShape, pointwise } from '../shared/elementwise';
import { rand } from './draws';
import { GENERATOR_OPTION, type GeneratorOption } from './generator';

/** The `classes`, and a fault wherever the draw that gave one was not `valid`. */
export const checkedDraw = register({
  name: 'checkedDraw',
  schema: { classes: 'tensor', valid: 'tensor' },
  meta({ classes, valid }) {
    expectDtype('checkedDraw', 'classes', classes, 'int32');
    expectDtype('checkedDraw', 'valid', valid, 'bool');
    return { shape: commonShape('checkedDraw', [classes, valid]), dtype: 'int32' };
  },
  sharding: elementwise,
  launches: ({ classes, valid }, out) => pointwise('drawn', 'int32', out, [classes, valid]),
});

/** Divides each weight by an exponential draw. The argmax of that is a sample in proportion to the weights. */
export function exponentialRace(weights: Tensor, uniforms: Tensor): Tensor {
  return weights.div(
    uniforms
      .clamp(2 ** -25)
      .log()
      .neg(),
  );
}

declare module '../../core/tensor' {
  interface Tensor {
    /** Draws positions along the last dim, in proportion to these weights, which need not sum to 1. One that is negative or not finite is an error, and so are too few positive ones. */
    multinomial(numSamples: number, options?: GeneratorOption & { replacement?: boolean }): Tensor;
  }
}

defineMethods({
  multinomial(numSamples, options) {
    const { replacement = false, generator } = readOptions('multinomial', options, {
      ...GENERATOR_OPTION,
      replacement: KINDS.boolean,
    });
    expectFloating('multinomial', 'the weights', expectTensor('multinomial', 'the weights', this));
    const classes = this.shape.at(-1);
    if (!classes)
      throw badArgument('multinomial', 'the weights', '[..., classes]', this, 'SHAPE_MISMATCH');
    if (expect('multinomial', 'numSamples', numSamples, KINDS.count) > classes && !replacement) {
      throw badArgument(
        'multinomial',
        'numSamples',
        `at most ${classes} without replacement`,
        numSamples,
      );
    }
    const race = (weights: Tensor): Tensor =>
      exponentialRace(weights, rand(weights.shape, { device: this.device, generator }));
    return temporaries(() => {
      const given = this.detach().to('float32');
      // Now no quotient overflows, and a row with NaN, Infinity or only zeros has NaN.
      const weights = given.div(given.max(-1, { keepdim: true }).abs());
      const valid = weights.min(-1, { keepdim: true }).ge(0);
      if (replacement) {
        const races = race(weights.unsqueeze(-2).expand(this.shape.toSpliced(-1, 0, numSamples)));
        return checkedDraw({ classes: races.argmax(-1), valid });
      }
      const { values, indices } = where(given.eq(0), -1, race(weights)).topk(numSamples);
      return checkedDraw({
        classes: indices,
        valid: numSamples > 1 ? valid.and(values.ge(0)) : valid,
      });
    });
  },
});
