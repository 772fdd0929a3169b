// The command line of the examples that take a model's folder.
import { parseArgs } from 'node:util';
import * as ft from 'flashtrace';

function parse(defaults) {
  const options = Object.fromEntries(
    Object.keys(defaults).map((name) => [name, { type: 'string' }]),
  );
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: { ...options, help: { type: 'boolean' } },
  });
  for (const [name, typed] of Object.entries(values)) {
    if (typeof defaults[name] !== 'number') continue;
    values[name] = parseFloat(typed) >= 0 ? Number(typed) : NaN;
    if (!Number.isFinite(values[name]))
      throw new Error(`--${name} must be a number, 0 or more, but got ${typed}`);
  }
  return [positionals, { ...defaults, ...values }];
}

/** Calls `main(positionals, flags)`, if there are at least as many of the first as `names` has. */
export async function runCommand(names, own, main) {
  const defaults = { ...own, device: 'best', dtype: 'auto', seed: 0 };
  const flagList = Object.entries(defaults).map(([name, value]) => `[--${name} ${value}]`);
  const usage = `Arguments: ${[...names, ...flagList].join(' ')}`;
  try {
    const [positionals, flags] = parse(defaults);
    if (flags.help) return console.log(usage);
    if (positionals.length < names.length) throw new Error(usage);
    if (flags.device === 'best') flags.device = ft.bestDevice();
    if (flags.dtype === 'auto') flags.dtype = flags.device === 'cpu' ? 'float32' : 'bfloat16';
    ft.manualSeed(flags.seed);
    await main(positionals, flags);
  } catch (error) {
    console.error(error.message);
    process.exitCode = 1;
  }
}
