export { benchmark, type BenchmarkOptions, type BenchmarkResult, type Timing } from './benchmark';
export { profile, recordFunction, type Profile } from './profile';
export type { ProfileOptions, ProfileRow } from './rows';
