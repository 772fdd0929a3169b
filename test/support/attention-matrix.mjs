import { onEachDevice } from './devices.mjs';
import { matrixCases } from '../../selftest/matrix.mjs';

export function describeMatrix(dtype) {
  onEachDevice(`attention matrix, ${dtype}`, (device) => {
    for (const { title, check } of matrixCases(dtype)) it(title, () => check(device));
  });
}
