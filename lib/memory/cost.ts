// A rough model of a kernel's time, in the bytes that could be moved meanwhile.
import { viewsOf, type Launch } from '../backend/kernels/launch';
import { BYTES } from '../backend/view';
import { countOf, spanOf } from '../core/shape';

/** About an H100's in 16 bits. Only the order of the costs matters, which other chips share. */
const MULTIPLY_ADDS_PER_BYTE = 100;

function multiplyAddsOf(launch: Launch): number {
  switch (launch.kernel) {
    case 'Matmul':
      return countOf(launch.out.shape) * launch.a.shape[2];
    case 'GroupedMatmul': {
      const { a, rowsOfA, out } = launch;
      const depth = out.shape.length === 3 && rowsOfA ? countOf(rowsOfA.shape) : a.shape[2];
      return countOf(out.shape.slice(-2)) * depth;
    }
    case 'AddMatmul':
    case 'FusedMatmul':
      return multiplyAddsOf({ ...launch.product, kernel: 'Matmul' });
    case 'Float8Matmul':
      return (countOf(launch.out.shape) * launch.a.codes.shape[1]) / 2;
    case 'QuantizedMatmul':
      return countOf(launch.out.shape) * launch.x.shape[launch.x.shape.length - 1];
    case 'AttentionForward': {
      const { q, k, out, left, right } = launch.problem;
      const keys = Math.min(k.shape[1] / (right === 0 ? 2 : 1), left + right + 1);
      return (countOf(q.shape) + countOf(out.shape)) * keys;
    }
    default:
      // A generated product says so itself.
      return 'multiplyAdds' in launch ? (launch.multiplyAdds as number) : 0;
  }
}

export function costOf(launches: readonly Launch[]): number {
  const costs = [
    ...viewsOf(launches).map(({ shape, strides, dtype }) => spanOf(shape, strides) * BYTES[dtype]),
    ...launches.map((launch) => multiplyAddsOf(launch) / MULTIPLY_ADDS_PER_BYTE),
  ];
  return costs.reduce((sum, cost) => sum + cost, 0);
}
