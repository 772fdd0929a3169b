export { loadCheckpoint, readCheckpoint, type Checkpoint } from './checkpoint/load';
export { saveCheckpoint } from './checkpoint/save';
export type { FileLocation, InputSource } from './files';
export { load, type LoadOptions } from './safetensors/load';
export { loadNpy, saveNpy } from './npy';
export type { Stateful } from './checkpoint/parts';
export { save, type SaveOptions } from './safetensors/save';
