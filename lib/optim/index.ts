export { Adafactor, type AdafactorOptions } from './adafactor';
export { Adam, AdamW, type AdamOptions } from './adam';
export { clipGradNorm } from './clip';
export type { ParamGroup, ParamGroupOptions, ParametersOrGroups } from './groups';
export { Muon, type MuonOptions } from './muon';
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
export { SGD, type SgdOptions } from './sgd';
export type { OptimizerState } from './state';
