export { loadCheckpoint, readCheckpoint, saveCheckpoint, type Checkpoint } from './checkpoint';
export { load, type LoadOptions } from './load';
export type { Stateful } from './parts';
export { save, type SaveOptions } from './save';
