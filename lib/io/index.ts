export {
  loadCheckpoint,
  readCheckpoint,
  saveCheckpoint,
  type Checkpoint,
  type Stateful,
} from './checkpoint';
export { load, type LoadOptions } from './load';
export { save, type SaveOptions } from './save';
