// `flashtrace train`: from flags and a file to a trained model and a report.
import * as ft from '../..';
import { backendOf } from '../../backend/device';
import { describe } from '../../backend/errors';
import { deviceThatRuns } from '../../ops/best-device';
import { formatCount, formatSeconds, lossCurve } from '../format';
import { UsageError } from '../usage';
import { Corpus, ownText, readText } from './corpus';
import { parseFlags, pathFrom, settingsFrom, USAGE, type Flags, type Settings } from './flags';
import { Gpt } from './gpt';
import type { Interruption } from './interruption';
import { Progress } from './progress';
import { agreedExitCode, joinRanks } from './ranks';
import { expectSavable, moveGenerator, readSavedRun, sparePath, type SavedRun } from './saved-run';
import { makeOptimizer, sample, train, validate } from './trainer';
import { activationDtype, type Precision } from './precision';

/** The GPU if this model's matrix products and attention run on it; else the CPU, and why. */
function chooseDevice(flags: Flags): { device: ft.Device; why?: string } {
  if (flags.device) return { device: flags.device };
  const { device, obstacle } = deviceThatRuns((gpu) => {
    const x = ft.zeros([1, 8, 8, 8], {
      device: gpu,
      dtype: activationDtype(chooseDtype(flags, gpu)),
    });
    ft.attention(x.matmul(x), x, x);
  });
  if (device !== 'cpu') return { device: backendOf(device) };
  return { device, why: obstacle?.message ?? 'none was found' };
}

/** Neither the CPU nor Turing multiplies bfloat16 any faster than float32. */
function chooseDtype({ dtype }: Flags, device: ft.Device): Precision {
  const isSlow = device === 'cpu' || ft.deviceInfo(device).architecture === 'sm_75';
  return dtype ?? (isSlow ? 'float32' : 'bfloat16');
}

function loadCorpus(
  file: string | undefined,
  { context }: Settings,
  saved?: SavedRun,
): { corpus: Corpus; held: number } {
  const text = file === undefined ? ownText() : readText(pathFrom(file));
  const corpus = new Corpus(text, saved && [...saved.text.alphabet]);
  // The package's own text changes with each release, and must not strand a checkpoint.
  if (file !== undefined && corpus.unknownCharacters.length > 0) {
    throw new ft.FlashtraceError(
      'BAD_FILE',
      `${file} has characters that the checkpoint's model lacks: ${describe(corpus.unknownCharacters)}. Give the text that it was trained on`,
    );
  }
  const { length } = corpus.ids;
  const held = Math.floor(length / 10);
  if (held >= 2 && length - held > context) return { corpus, held };
  const least = Math.max(context + 1 + Math.floor(context / 9), 20);
  throw new ft.FlashtraceError(
    'BAD_FILE',
    `${file ?? 'the text'} has ${length} characters, and a context of ${context} needs ${least}. Give a longer text or a smaller --context`,
  );
}

/** From the flags, and any checkpoint, to all that defines a run. It says what it chose. */
async function prepare(
  flags: Flags,
): Promise<{ run: SavedRun; saved?: SavedRun; corpus: Corpus; held: number; mesh?: ft.Mesh }> {
  const saved = flags.resume === undefined ? undefined : await readSavedRun(flags.resume);
  const settings = settingsFrom(flags, saved?.settings);
  const step = saved?.step ?? 0;
  if (settings.steps < step)
    throw new UsageError(
      `--steps must be at least the ${step} that the checkpoint has taken, but got ${settings.steps}`,
    );
  await expectSavable(flags);
  const file = flags.file ?? saved?.text.file ?? undefined;
  const { corpus, held } = loadCorpus(file, settings, saved);
  const { device: kind, why } = chooseDevice(flags);
  const { device, mesh } = joinRanks(kind, settings.batch);
  const stays = saved && backendOf(saved.device) === backendOf(device);
  const dtype = flags.dtype ?? (stays ? saved.dtype : chooseDtype(flags, device));
  const { name, architecture, processors } = ft.deviceInfo(device);
  const { sha256, alphabet, ids } = corpus;

  console.log(
    `Device  ${device}: ${name}, ${architecture}${device === 'cpu' ? `, ${processors} threads` : ''}, in ${dtype}`,
  );
  if (why) console.log(`        Not on a GPU: ${why}`);
  if (mesh)
    console.log(
      `Ranks   ${mesh.shape.data}, through ${ft.distributed.init().engine?.toUpperCase()}`,
    );
  console.log(
    `Text    ${file ?? "flashtrace's docs and source"}: ${formatCount(ids.length)} characters, ${alphabet.length} distinct`,
  );
  if (saved && saved.text.sha256 !== sha256)
    console.log('        Not the text that the checkpoint was trained on');
  if (saved) console.log(`Resume  ${flags.resume}: after step ${step}`);
  const text = {
    file: file === undefined ? null : pathFrom(file),
    sha256,
    alphabet: alphabet.join(''),
  };
  return {
    run: { command: 'train', settings, step, device, dtype, text },
    saved,
    corpus,
    held,
    mesh,
  };
}

/** Trains, and saves as the flags and any signal ask. Gives each step's loss, unless it was stopped. */
async function fit(
  model: Gpt,
  text: ft.Tensor,
  run: SavedRun,
  { save, saveEvery, resume }: Flags,
  interruption: Interruption,
  saved?: SavedRun,
  mesh?: ft.Mesh,
): Promise<number[] | undefined> {
  const { settings, step: first, dtype } = run;
  const optimizer = makeOptimizer(model);
  const progress = new Progress(first, settings.steps, settings.batch * settings.context);
  const parts = { model, optimizer, progress };
  if (resume !== undefined && saved) {
    await ft.loadCheckpoint(resume, parts);
    moveGenerator(saved.device, run.device);
  }
  const saveTo = async (path: string): Promise<void> => {
    await progress.catchUp();
    await ft.saveCheckpoint(path, parts, { data: { ...run, step: progress.losses.length } });
  };

  // A thread's output waits for its event loop, and the first step may be long.
  await new Promise((resolve) => process.stdout.write('', resolve));
  const config = { ...settings, dtype, first, mesh };
  let agreed = 0;
  const exitCode = (): number => (mesh ? agreed : interruption.exitCode);
  const { calls, compiles } = await train(model, optimizer, text, config, async (loss, done) => {
    await progress.record(loss);
    if (save && saveEvery && done % saveEvery === 0 && done < settings.steps) await saveTo(save);
    if (mesh) agreed = agreedExitCode(interruption.exitCode, done);
    return !exitCode();
  });
  await progress.catchUp();
  const done = progress.losses.length;
  if (exitCode()) {
    const path = save ?? sparePath(done);
    await saveTo(path);
    console.log(`\nStopped after step ${done}. Go on with --resume ${path}`);
  } else {
    console.log(
      `\nTrained in ${formatSeconds(progress.seconds)}: ${formatCount(calls)} replays of ${compiles} graph`,
    );
    if (save) await saveTo(save).then(() => console.log(`Saved ${save}`));
  }
  return exitCode() ? undefined : progress.losses;
}

export async function trainCommand(args: string[], interruption: Interruption): Promise<void> {
  const flags = parseFlags(args);
  if (flags.help) return console.log(USAGE);
  const { run, saved, corpus, held, mesh } = await prepare(flags);
  const { device } = run;
  const config = { ...run.settings, dtype: run.dtype };
  const { layers, heads, width, context } = config;

  ft.setDeterministic(config.deterministic);
  ft.manualSeed(config.seed);
  const model = new Gpt({ ...config, vocabulary: corpus.alphabet.length }).to(device);
  const size = model.parameters().reduce((sum, parameter) => sum + parameter.numel(), 0);
  console.log(
    `Model   ${layers} layers, ${heads} heads, width ${width}, context ${context}: ${formatCount(size)} parameters\n`,
  );

  const [training, validation] = ft
    .tensor(corpus.ids, { device })
    .split([corpus.ids.length - held, held]);
  const losses = await interruption.deferDuring(() =>
    fit(model, training, run, flags, interruption, saved, mesh),
  );
  if (!losses) return;
  console.log(`Validation loss ${(await validate(model, validation, config)).toFixed(4)}\n`);
  console.log(`Training loss\n${lossCurve(losses)}`);
  if (config.sample > 0)
    console.log(
      `\nSample\n${corpus.decode(await sample(model, corpus.ids[0], config.sample, config))}`,
    );
}
