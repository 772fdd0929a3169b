import './backend/bundling';
import './ops';
import { BlockMask } from './attention/mods/block-mask';
import { Mesh } from './backend/world/mesh';
import { Explanation } from './compile/explain/explanation';
import { checkedExports, checkMethods } from './core/guards/arity';
import { refuseLostAssignments } from './core/guards/assignments';
import { Tensor } from './core/tensor';
import * as nn from './nn';
import { noteBuiltIn } from './nn/built-in';
import { ParamGroup } from './optim/groups';
import { Profile } from './profiler/profile';

export type { DeviceInfo, MemoryStats } from './backend/addon-types';
export type { Device } from './backend/device';
export { FlashtraceError, type ErrorCode } from './backend/errors';
export type { DType, Shape } from './backend/view';

export { grad, type BackwardOptions, type GradOptions } from './core/autograd/grad';
export { customGradient } from './core/autograd/custom-gradient';
export type { GradientHook } from './core/autograd/hooks';
export { jvp } from './core/autograd/jvp';
export { inBackground } from './core/background';
export { autocast, enableGrad, noGrad, setBatchInvariant, setDeterministic } from './core/mode';
export { ops } from './core/dispatch/registry';
export { keep, scope } from './core/scope';
export { Tensor } from './core/tensor';

export * from './ops';
export { sampleRows, type RowSampling } from './ops/random/sample-rows';
export { sampleLogits, type SamplingOptions } from './ops/random/sampling';

export * from './recompute';
export * from './compile';
export * from './replay';

export * from './attention';

export * from './io';

export * from './custom';
export * from './opcheck';
export * from './profiler';
export * from './info';

export type { Mesh, PartitionSpec } from './backend/world/mesh';
export { mixExperts, type Expert, type MixOptions, type Routing } from './distributed/experts';
export { markSharding } from './distributed/sharding';
export { mesh, setGlobalMesh } from './ops/sharding/marks';

export * as distributed from './distributed';
export * as nn from './nn';
export * as optim from './optim';

// Users get instances of these classes, and never construct one.
[Tensor, BlockMask, Explanation, Mesh, ParamGroup, Profile].forEach(checkMethods);
refuseLostAssignments();
// Node finds the names for `import` by reading this file, and forgets them at an assignment to `exports`.
Object.assign(module, { exports: checkedExports(module.exports as object, [Tensor]) });
noteBuiltIn(nn);
