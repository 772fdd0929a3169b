// Rounds a weight to four or eight bits.
import { FLOAT8 } from '../../backend/view';
import { expect, KINDS, oneOf, readOptions } from '../../core/checks';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { expectLayout, floatOperand } from '../shared/operands';
import { GROUP_SIZE, inGroups, type QuantizedWeight } from './quantized';

export interface QuantizeOptions {
  weights: 'float8_e4m3' | 'int4';
  /** The columns that share a scale. By default 128 in int4, and the whole row in float8. */
  groupSize?: number;
}

const FORMAT = oneOf(FLOAT8, 'int4');

/** The largest float8_e4m3. */
const FLOAT8_MAX = 448;

/** Gives 1 in place of 0, for a group that is all zeros. */
const nonzero = (scales: Tensor): Tensor => scales.maskedFill(scales.eq(0), 1);

/** `groups` is `[rows, groups, groupSize]`. The range always includes 0, so that 0 has a code. */
function toInt4(groups: Tensor): [codes: Tensor, scales: Tensor, zeros: Tensor] {
  const low = groups.min(-1, { keepdim: true }).minimum(0);
  const scales = nonzero(groups.max(-1, { keepdim: true }).maximum(0).sub(low).div(15));
  const zeros = low.div(scales).neg().round();
  const codes = groups.div(scales).round().add(zeros).clamp(0, 15).to('int32');
  const words = codes
    .view([groups.shape[0], (groups.shape[1] * groups.shape[2]) / 8, 8])
    .unbind(-1)
    .reduce((word, code, i) => word.bitwiseOr(code.bitwiseLeftShift(4 * i)));
  return [words, scales, zeros.to('uint8')];
}

function toFloat8(groups: Tensor): [codes: Tensor, scales: Tensor] {
  const scales = nonzero(groups.abs().max(-1, { keepdim: true }).div(FLOAT8_MAX));
  return [groups.div(scales).flatten(1).to(FLOAT8), scales];
}

/** Rounds each element of a weight `[outFeatures, inFeatures]` to its nearest code. */
export function quantizeWeight(weight: Tensor, options: QuantizeOptions): QuantizedWeight {
  const where = 'quantizeWeight';
  const given = readOptions(where, options, { weights: KINDS.string, groupSize: GROUP_SIZE });
  const isInt4 = expect(where, 'weights', given.weights, FORMAT) === 'int4';
  const [, columns] = floatOperand(where, 'weight', weight).shape;
  const fits = weight.ndim === 2 && GROUP_SIZE.test(columns);
  expectLayout(where, 'weight', weight, fits, '[outFeatures, a multiple of 8 inFeatures]');
  const groupSize = Math.min(given.groupSize ?? (isInt4 ? 128 : columns), columns);
  return temporaries(() =>
    withMode({ grad: false, autocast: undefined }, () => {
      const [codes, scales, zeros] = (isInt4 ? toInt4 : toFloat8)(inGroups(weight, groupSize));
      return {
        codes: codes.narrow(1, 0, isInt4 ? columns / 8 : columns).contiguous(),
        scales: scales.squeeze(-1),
        zeros: zeros?.squeeze(-1),
        groupSize,
      };
    }),
  );
}
