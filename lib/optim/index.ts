export { Adam, AdamW, type AdamOptions } from './adam';
export { clipGradNorm } from './clip';
export type { ParamGroup, ParamGroupOptions } from './groups';
export type { Optimizer, OptimizerOptions } from './optimizer';
export { GradScaler, type GradScalerOptions } from './scaler';
export {
  cosineSchedule,
  LambdaLR,
  linearSchedule,
  type Schedule,
  type ScheduleOptions,
} from './schedules';
export { SGD, type SgdOptions } from './sgd';
