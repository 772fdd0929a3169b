import type { Tensor } from './tensor';

/** While a checkpointed function runs, `watcher` is told of each tensor that it uses. */
export const usage: { watcher: ((tensor: Tensor) => void) | undefined } = { watcher: undefined };
