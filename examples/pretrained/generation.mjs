import * as ft from 'flashtrace';
import { PagedCache } from './paged-cache.mjs';

/**
 * Continues each prompt, an array of ids, by `count` tokens or up to one in `stops`. Prompts of any
 * lengths share each step, which is one graph. `sampling` goes to `ft.sampleLogits`.
 */
export async function generate(model, prompts, count, { stops = [], pageSize, ...sampling } = {}) {
  const { context } = model.sizes;
  for (const { length } of prompts) {
    if (length === 0 || length + count > context)
      throw new Error(
        `a prompt must have from 1 to ${context - count} tokens, to leave ${count} of the model's ${context}, but got ${length}`,
      );
  }
  const [{ device, dtype }] = model.eval().parameters();
  return ft.scope(async () => {
    const limits = prompts.map(({ length }) => length + count);
    const cache = new PagedCache(model.sizes, limits, { pageSize, device, dtype });
    const draw = (ids, first) => ft.sampleLogits(cache.advance(model, ids, first), sampling);
    const step = ft.compile((latest) => draw(latest.unsqueeze(1)), { fullgraph: true });
    const prefill = (prompt, sequence) =>
      draw(ft.tensor([prompt], { dtype: 'int32', device }), sequence);

    const outputs = prompts.map(() => []);
    const isOpen = (output) => !stops.includes(output.at(-1));
    let latest;
    for (let made = 0; made < count && outputs.some(isOpen); made++) {
      prompts.forEach(({ length }, sequence) => cache.reserve(sequence, length + made));
      latest = latest
        ? step(latest)
        : ft.cat(prompts.map((prompt, i) => ft.scope(() => prefill(prompt, i))));
      (await latest.data()).forEach((id, i) => isOpen(outputs[i]) && outputs[i].push(id));
    }
    return outputs;
  });
}
