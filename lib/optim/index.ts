export { Adam, AdamW, type AdamOptions } from './adam';
export { clipGradNorm } from './clip';
export type { Optimizer, OptimizerOptions } from './optimizer';
export { GradScaler, type GradScalerOptions } from './scaler';
export { SGD, type SgdOptions } from './sgd';
