export { loadCheckpoint, readCheckpoint, saveCheckpoint, type Checkpoint } from './checkpoint';
export type { FileLocation, InputSource } from './files';
export { load, type LoadOptions } from './load';
export { loadNpy, saveNpy } from './npy';
export type { Stateful } from './parts';
export { save, type SaveOptions } from './save';
