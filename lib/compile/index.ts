export { compile } from './compile';
export { explain } from './explain';
export type { BreakReason, CompileTimes, Explanation } from './explanation';
export type { Compiled, CompileOptions, CompileStats } from './types';
