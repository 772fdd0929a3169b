import { register } from '../../core/dispatch/dispatch';
import { shardwise } from '../sharding/rules';

/** Multiplies contiguous tensors in place by a float32 scalar. Where that is 1, it does not touch them. */
export const scaleAll = register({
  name: 'scaleAll',
  schema: { tensors: 'tensors', factor: 'tensor' },
  mutates: ['tensors'],
  meta: () => [],
  sharding: shardwise,
  launches: ({ tensors, factor }) => ({ kernel: 'ScaleAll', tensors, factor }),
});
