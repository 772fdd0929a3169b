export type { World } from '../backend/world/world';
export { barrier, currentWorld, init, type InitOptions } from './init';
export { fromShard, fullyShard, partitionSpecOf, shardOf } from './sharding';
