export { Adam, AdamW, type AdamOptions } from './adam';
export { clipGradNorm } from './clip';
export type { Optimizer, OptimizerOptions } from './optimizer';
export { SGD, type SgdOptions } from './sgd';
