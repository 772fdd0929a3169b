// Jobs about what the ranks hold, save and lose.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { stepOf, transformer, weightsOf } from './training.mjs';

/** With `sharded`, over all ranks. */
function start(sharded) {
  const world = ft.distributed.init({ device: 'cpu' });
  ft.manualSeed(1);
  const mesh = sharded && ft.mesh({ fsdp: world.size });
  const run = transformer('cpu', mesh, { batch: 'fsdp', stored: 'fsdp' });
  const step = ft.compile(stepOf(run));
  const parts = { model: run.model, optimizer: run.optimizer };
  return { ...world, parts, step: () => step(...run.draw()).item() };
}

export async function resume({ from, to, steps, sharded = true }) {
  const { parts, step } = start(sharded);
  if (from) await ft.loadCheckpoint(from, parts);
  const losses = Array.from({ length: steps }, step);
  if (to) await ft.saveCheckpoint(to, parts);
  if (to) await ft.save(`${to}.index.json`, parts.model.stateDict(), { maxShardBytes: 20_000 });
  const unwritable = await ft
    .saveCheckpoint(join(from ?? to, 'inside'), parts)
    .catch(({ code }) => code);
  return { losses, weights: weightsOf(parts.model), unwritable };
}

/**
 * Takes 3 steps on a 2 × 2 mesh, and saves a file for each rank after each. Gives what went wrong with
 * saves that cannot be written, at the index and in rank 2 alone.
 */
export async function saveByRank(path) {
  const { rank } = ft.distributed.init({ device: 'cpu' });
  ft.manualSeed(1);
  const mesh = ft.mesh({ fsdp: 2, model: 2 });
  const run = transformer('cpu', mesh, { batch: 'fsdp', stored: 'fsdp', heads: 'model' });
  const parts = { model: run.model, optimizer: run.optimizer };
  const losses = [];
  for (const step of [1, 2, 3]) {
    losses.push(stepOf(run)(...run.draw()).item());
    await ft.saveCheckpoint(path, parts, { data: step });
  }
  const weights = weightsOf(run.model);
  const messageOf = (saving) => saving.catch(({ message }) => message);
  const noFolder = await messageOf(ft.saveCheckpoint(join(path, 'inside.json'), parts));
  const saving = messageOf(ft.saveCheckpoint(path, parts, { data: 4 }));
  if (rank === 2)
    for (const weight of Object.values(run.model.stateDict()))
      ft.distributed.shardOf(weight).zero_();
  return { losses, weights, noFolder, changed: await saving };
}

/** Two sharded saves at once, of 1s and 2s and then of 3s and 4s. */
export async function overlap(path) {
  const mesh = ft.mesh({ fsdp: ft.distributed.init({ device: 'cpu' }).size });
  const part = (value) => ft.markSharding(ft.full([4], value), mesh, ['fsdp']);
  const saves = [1, 3].map((value) => ft.save(path, { a: part(value), b: part(value + 1) }));
  await new Promise(setImmediate);
  let refusal = null;
  try {
    // Only rank 0 gets here before the saves are over.
    if (ft.distributed.init().rank === 0) ft.distributed.barrier();
  } catch ({ message }) {
    refusal = message;
  }
  await Promise.all(saves);
  return { refusal, values: Object.values(await ft.load(path)).map((tensor) => tensor.toArray()) };
}

export function initLate(seed) {
  if (seed !== null) ft.manualSeed(seed);
  const weights = new ft.nn.Linear(2, 2).weight.toArray();
  try {
    ft.distributed.init({ device: 'cpu' });
    return weights;
  } catch ({ message }) {
    return message;
  }
}

/** Rank 1 meets its fate while the second checkpoint is being written. */
export async function fail(folder, fate) {
  writeFileSync(join(folder, `pid-${process.env.OMPI_COMM_WORLD_RANK}`), String(process.pid));
  const sleep = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
  if (fate === 'absent' && process.env.OMPI_COMM_WORLD_RANK === '1') sleep();
  const { rank, parts, step } = start(true);
  const path = join(folder, 'checkpoint');
  for (const done of [1, 2]) {
    step();
    if (done === 2 && rank === 1 && fate === 'killed') process.kill(process.pid, 'SIGKILL');
    if (done === 2 && rank === 1) sleep();
    await ft.saveCheckpoint(path, parts, { data: done });
  }
}

/** Bytes of a model of 8 wide layers: of its state between steps, and the peak within one. */
export function memory({ sharded, compiled }) {
  const { size } = ft.distributed.init();
  const before = ft.memoryStats().allocatedBytes;
  const layers = Array.from({ length: 8 }, () => new ft.nn.Linear(256, 256));
  const model = new ft.nn.Sequential(...layers);
  let x = ft.randn([16, 256]);
  if (sharded) {
    const mesh = ft.mesh({ fsdp: size });
    ft.distributed.fullyShard(model, mesh, 'fsdp');
    x = ft.markSharding(x, mesh, ['fsdp', null]);
  }
  const optimizer = new ft.optim.AdamW(model.parameters());
  const eager = stepOf({
    model,
    optimizer,
    lossOf: (input) => ft.mseLoss(model.forward(input), input),
  });
  const step = compiled ? ft.compile(eager) : eager;
  for (let i = 0; i < 3; i++) {
    ft.resetPeakMemoryStats();
    ft.scope(() => void step(x));
  }
  const { allocatedBytes, peakBytes } = ft.memoryStats();
  return { held: allocatedBytes - before, peak: peakBytes - before };
}
