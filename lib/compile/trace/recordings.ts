// A compiled function's recordings, as a trie of ops. A recording is the path from the root to where a
// graph was launched. A call follows the path that its ops match, and branches off where none does.
import type { Signature } from '../../core/dispatch/signature';
import type { Graphs, RecordedOp } from '../graph/graph';
import type { GraphNode } from '../graph/node';
import type { Outline } from '../graph/numbers';

/** Past this many, the least recently used is evicted. */
export const MAX_RECORDINGS = 128;

/** A place in the trie. */
export class Position {
  /** The most recently followed comes first. */
  readonly branches: Entry[] = [];
  /** The compiled graphs, if a recording ends here. */
  graphs: Graphs | undefined;
  /** True once no recording passes through it. */
  pruned = false;

  /** The entries that lead here from `start`, by default the root. */
  path(start?: Position): Entry[] {
    const path: Entry[] = [];
    for (let at = this as Position; at !== start && at instanceof Entry; at = at.parent)
      path.push(at);
    return path.reverse();
  }
}

/** One op, and the position after it. */
export class Entry extends Position implements RecordedOp {
  /** Set once its numbers have been seen to change. They are then inputs of the graph. */
  varies = false;

  constructor(
    readonly parent: Position,
    /** The slot and the offset of each of its tensors. */
    readonly places: readonly unknown[],
    /** The latest matching call's, for a quick test by identity. If that fails, `outline` is compared. */
    public signature: Signature,
    readonly outline: Outline,
    /** The op, on placeholders. */
    readonly node: GraphNode,
    readonly line: string,
  ) {
    super();
  }
}

export class Recordings {
  readonly root = new Position();
  /** Raised whenever an entry starts to vary, which invalidates the cached backward passes. */
  revision = 0;
  /** Whether some call has run no op at all. */
  hasEmpty = false;
  /** The most recently used comes last. */
  private readonly ends = new Set<Position>();
  private latest: Position | undefined;

  /** `dropped` is told of each recording that is evicted. */
  constructor(private readonly dropped?: (graphs: Graphs) => void) {}

  /** Notes that the recording which ends at `end` is being run. */
  touch(end: Position): void {
    if (end === this.latest) return;
    this.latest = end;
    this.ends.delete(end);
    if (this.ends.add(end).size <= MAX_RECORDINGS) return;
    const [oldest] = this.ends;
    if (oldest.graphs) this.dropped?.(oldest.graphs);
    this.remove(oldest);
  }

  dispose(): void {
    for (const end of this.ends) this.remove(end);
  }

  private remove(end: Position): void {
    this.ends.delete(end);
    end.graphs?.dispose();
    end.graphs = undefined;
    for (let at = end; at instanceof Entry && !at.branches.length && !this.ends.has(at);) {
      at.pruned = true;
      at.parent.branches.splice(at.parent.branches.indexOf(at), 1);
      at = at.parent;
    }
  }
}
