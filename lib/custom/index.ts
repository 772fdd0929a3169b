export { defineOp } from './define';
export type {
  CustomOpDefinition,
  KernelLaunch,
  KernelTensor,
  OpSchema,
  OutputSpec,
} from './definition';
