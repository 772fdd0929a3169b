export { compile } from './compile';
export { explain } from './explain/explain';
export type { BreakReason, CompileTimes, Explanation } from './explain/explanation';
export type { Compiled, CompileOptions, CompileStats } from './types';
