export { compile } from './compile';
export { explain } from './explain/explain';
export type { CompileTimes, Explanation } from './explain/explanation';
export type { BreakReason } from './explain/stage';
export type { Compiled, CompileOptions, CompileStats } from './types';
