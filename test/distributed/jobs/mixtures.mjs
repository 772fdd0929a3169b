// The pretrained mixtures of experts, with the experts and the batch split over the ranks.
import * as ft from 'flashtrace';
import { loadModel } from 'flashtrace/models';
import { fixture } from '../../support/models.mjs';

/** The logits and every gradient. */
async function resultsOf(name, mesh) {
  const model = await loadModel(fixture(name), { device: 'cpu', dtype: 'float32' });
  const stacked = model.namedParameters().filter(([key]) => key.includes('.experts.'));
  for (const [, weight] of mesh ? stacked : [])
    ft.markSharding(
      weight,
      mesh,
      weight.shape.map((_, dim) => (dim === 0 ? 'expert' : null)),
    );
  ft.manualSeed(0);
  const ids = ft.randint(0, 48, [6, 3]);
  const logits = model.forward(mesh ? ft.markSharding(ids, mesh, ['expert', null]) : ids);
  logits.sin().mean().backward();
  const results = [logits, ...model.parameters().flatMap(({ grad }) => grad ?? [])];
  return { stacked: stacked.length, values: results.flatMap((x) => [...x.dataSync()]) };
}

export async function wholeAndSplit(names) {
  const mesh = ft.mesh({ expert: ft.distributed.init({ device: 'cpu' }).size });
  const pairs = [];
  for (const name of names) pairs.push([await resultsOf(name), await resultsOf(name, mesh)]);
  return pairs;
}
