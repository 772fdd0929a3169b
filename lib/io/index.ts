export {
  loadCheckpoint,
  readCheckpoint,
  saveCheckpoint,
  type Checkpoint,
} from './checkpoint/checkpoint';
export type { FileLocation, InputSource } from './files';
export { load, type LoadOptions } from './safetensors/load';
export { loadNpy, saveNpy } from './npy';
export type { Stateful } from './checkpoint/parts';
export { save, type SaveOptions } from './safetensors/save';
