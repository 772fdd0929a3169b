// Draws that take a tensor's shape, or fill it. They are made in float32.
import { badArgument } from '../../backend/errors';
import { expect, KINDS, numberThat, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { replaceWith } from '../pointwise/in-place';
import { floatOperand } from '../shared/operands';
import { rand, randn, type RandomOptions } from './draws';
import { GENERATOR_OPTION, type GeneratorOption } from './generator';

function refill(
  name: string,
  x: Tensor,
  options: unknown,
  draw: (options: RandomOptions) => Tensor,
): Tensor {
  const { generator } = readOptions(name, options, GENERATOR_OPTION);
  const { device } = floatOperand(name, 'the tensor', x);
  return replaceWith(name, x, [], () => draw({ device, generator }));
}

const RATE = numberThat('a finite number above 0', (rate) => rate > 0 && rate < Infinity);

declare module '../../core/tensor' {
  interface Tensor {
    /** 1 with each element's probability, and otherwise 0. */
    bernoulli(options?: GeneratorOption): Tensor;
    /** From `low` (0) up to, but not including, `high` (1). */
    uniform_(low?: number, high?: number, options?: GeneratorOption): this;
    normal_(mean?: number, std?: number, options?: GeneratorOption): this;
    /** With a mean of `1 / rate`. Every draw is above 0. */
    exponential_(rate?: number, options?: GeneratorOption): this;
  }
}

defineMethods({
  bernoulli(options) {
    const { generator } = readOptions('bernoulli', options, GENERATOR_OPTION);
    const { shape, dtype, device } = floatOperand('bernoulli', 'the tensor', this);
    return temporaries(() => rand(shape, { device, generator }).lt(this.to('float32')).to(dtype));
  },
  uniform_(low = 0, high = 1, options) {
    return refill('uniform_', this, options, (drawing) => {
      if (
        expect('uniform_', 'high', high, KINDS.finite) <
        expect('uniform_', 'low', low, KINDS.finite)
      )
        throw badArgument('uniform_', 'high', `at least low, ${low}`, high);
      const values = rand(this.shape, drawing)
        .mul(high - low)
        .add(low)
        .to(this.dtype);
      // Rounding can reach the end that is left out.
      return values.maskedFill(values.ge(high), low);
    });
  },
  normal_(mean = 0, std = 1, options) {
    return refill('normal_', this, options, (drawing) => {
      expect('normal_', 'mean', mean, KINDS.finite);
      expect('normal_', 'std', std, KINDS.nonNegative);
      return randn(this.shape, drawing).mul(std).add(mean);
    });
  },
  exponential_(rate = 1, options) {
    return refill('exponential_', this, options, (drawing) => {
      expect('exponential_', 'rate', rate, RATE);
      const least = this.dtype === 'float16' ? 2 ** -24 : 2 ** -126;
      return rand(this.shape, drawing)
        .clamp(2 ** -25)
        .log()
        .div(-rate)
        .clamp(least);
    });
  },
});
