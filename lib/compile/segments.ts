// The executables for the stretches between a function's breaks. Each is built on placeholders, so it
// holds no tensor's memory and serves whatever storages a later call brings.
import { Storage } from '../backend/storage';
import { viewOf, type View } from '../backend/view';
import { mode } from '../core/mode';
import { Executable, type Recording, type Workshop } from './executable';
import { mapViews } from './graph';
import { Extents, Places } from './inputs';
import { nodeOf, textOf } from './node';

/** The least recently used makes way for the next. */
const MAX_SEGMENTS = 128;

const PLACEHOLDER = { trace: {}, site: {} };

interface Entry {
  readonly executable: Executable;
  /** One for each of the segment's storages, in their order. */
  readonly placeholders: readonly Storage[];
}

/** A recording with its storages numbered, and those from outside cut down to the part that it uses. */
class Segment {
  readonly storages: readonly Storage[];
  readonly extents = new Extents();
  private readonly numbers: ReadonlyMap<Storage, number>;

  constructor(
    private readonly recording: Recording,
    private readonly wanted: ReadonlySet<Storage>,
  ) {
    this.storages = [...new Set(recording.nodes.flatMap(({ uses }) => uses))];
    this.numbers = new Map(this.storages.map((storage, i) => [storage, i]));
    const cover = (view: View): unknown => recording.made(view.storage) || this.extents.cover(view);
    for (const { args } of recording.nodes) mapViews(Object.values(args), cover);
  }

  /** Equal for two segments that one executable can serve. */
  key(): string {
    const { recording, numbers, extents } = this;
    const name = (view: View): string =>
      `${numbers.get(view.storage)} ${view.dtype} ${view.shape.join()} ${view.strides.join()} ${extents.offsetOf(view)}`;
    const ops = recording.nodes.map(
      ({ op, device, args, out }) => `${op.name} ${device} ${textOf([args, out], name)}`,
    );
    const roles = this.storages.map(
      (storage) => `${storage.device} ${recording.made(storage)} ${this.wanted.has(storage)}`,
    );
    return [mode.deterministic, ...roles, ...ops].join('\n');
  }

  build(workshop: Workshop): Entry {
    const { recording, storages, numbers, extents, wanted } = this;
    const placeholders = storages.map((storage) =>
      Object.assign(new Storage(storage.device, extents.bytesOf(storage), PLACEHOLDER), {
        era: storage.era,
      }),
    );
    const replace = (view: View): View => ({
      ...viewOf(view, { offset: extents.offsetOf(view) }),
      storage: placeholders[numbers.get(view.storage) as number],
    });
    const nodes = recording.nodes.map(({ op, args, out, device }) =>
      nodeOf(op, args, out, device, replace),
    );
    const made = new Set(placeholders.filter((_, i) => recording.made(storages[i])));
    const outputs = placeholders.filter((_, i) => wanted.has(storages[i]));
    const executable = new Executable({ nodes, made: made.has.bind(made) }, outputs, workshop);
    return { executable, placeholders };
  }
}

export class Segments {
  /** The most recently used comes last. */
  private readonly entries = new Map<string, Entry>();

  /** `built` calls the function that makes an executable, and takes note of it. */
  constructor(
    private readonly workshop: Workshop,
    private readonly built: <T extends { executable: Executable }>(build: () => T) => T,
  ) {}

  run(recording: Recording, wanted: ReadonlySet<Storage>): Executable {
    const segment = new Segment(recording, wanted);
    const key = segment.key();
    const entry = this.entries.get(key) ?? this.built(() => segment.build(this.workshop));
    this.entries.delete(key);
    this.entries.set(key, entry);
    if (this.entries.size > MAX_SEGMENTS) {
      const [[oldest, { executable }]] = this.entries;
      this.entries.delete(oldest);
      executable.dispose();
    }

    const places = new Places();
    segment.storages.forEach((storage, i) => {
      if (wanted.has(storage) || !recording.made(storage))
        places.set(entry.placeholders[i], segment.extents.startOf(storage));
    });
    entry.executable.run(places, () => undefined);
    return entry.executable;
  }
}
