export { Adafactor, type AdafactorOptions } from './algorithms/adafactor';
export { Adam, AdamW, type AdamOptions } from './algorithms/adam';
export { clipGradNorm } from './clip';
export type { ParamGroup, ParamGroupOptions, ParametersOrGroups } from './groups';
export { Muon, type MuonOptions } from './algorithms/muon';
export { Optimizer } from './optimizer';
export { GradScaler, type GradScalerOptions } from './scaler';
export {
  cosineSchedule,
  LambdaLR,
  linearSchedule,
  type Schedule,
  type ScheduleOptions,
} from './schedules';
export type { OptimizerOptions, StepSettings } from './settings';
export { SGD, type SgdOptions } from './algorithms/sgd';
export type { OptimizerState } from './state';
