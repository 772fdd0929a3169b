export { compile, type Compiled, type CompileOptions, type CompileStats } from './compile';
