// What `explain` gives.
import { inspect } from 'node:util';
import { dotOf, drawingOf, mermaidOf, type Drawing } from './drawing';
import type { BreakReason, Stage } from './stage';

/** Milliseconds, over all the graphs. */
export interface CompileTimes {
  /** Running the body. */
  readonly trace: number;
  /** Simplifying the graphs, and planning their memory and launches. */
  readonly plan: number;
  /** Generating code, or loading it from the disk cache. */
  readonly code: number;
}

function counted(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`;
}

/** Each distinct item once, with its count. */
function tally(items: readonly string[]): string[] {
  const counts = new Map<string, number>();
  for (const item of items) counts.set(item, (counts.get(item) ?? 0) + 1);
  return [...counts].map(([item, count]) => (count > 1 ? `${item} ×${count}` : item));
}

export class Explanation {
  readonly graphCount: number;
  readonly graphBreakCount: number;
  readonly breakReasons: BreakReason[];
  readonly opCount: number;
  /** Without dead and repeated ops. A view is no op. */
  readonly opsPerGraph: string[][];
  /** What each graph queues: an op, or several that were fused, joined by `+`. */
  readonly kernelsPerGraph: string[][];
  /** The arguments and settings that these graphs were recorded with. Others may need new graphs. */
  readonly guards: string[];
  readonly compileTimes: CompileTimes;
  readonly #stageLines: string[];
  readonly #drawing: Drawing;

  /** @internal */
  constructor(stages: readonly Stage[], guards: string[], compileTimes: CompileTimes) {
    const graphs = stages.filter((stage) => 'nodes' in stage);
    this.graphCount = graphs.length;
    this.breakReasons = stages.filter((stage) => 'reason' in stage);
    this.graphBreakCount = this.breakReasons.length;
    this.opsPerGraph = graphs.map(({ nodes }) => nodes.map(({ op }) => op.name));
    this.opCount = this.opsPerGraph.flat().length;
    this.kernelsPerGraph = graphs.map(({ kernels }) => [...kernels]);
    this.guards = guards;
    this.compileTimes = compileTimes;
    this.#drawing = drawingOf(stages);
    let number = 0;
    this.#stageLines = stages.flatMap((stage) =>
      'reason' in stage
        ? `Break at ${stage.file}:${stage.line}: ${stage.reason}`
        : [
            `Graph ${++number}: ${counted(stage.nodes.length, 'op')} in ${counted(stage.kernels.length, 'kernel')}`,
            ...tally(stage.kernels).map((line) => `  ${line}`),
          ],
    );
  }

  toString(): string {
    const times = Object.entries(this.compileTimes).map(
      ([name, time]: [string, number]) => `${name} ${time.toFixed(1)} ms`,
    );
    return [
      `${counted(this.graphCount, 'graph')}, ${counted(this.graphBreakCount, 'break')}, ${counted(this.opCount, 'op')}`,
      ...this.#stageLines,
      'Guards:',
      ...tally(this.guards).map((line) => `  ${line}`),
      `Compile times: ${times.join(', ')}`,
    ].join('\n');
  }

  /** The graphs and breaks as a Mermaid flowchart. */
  toMermaid(): string {
    return mermaidOf(this.#drawing);
  }

  /** The graphs and breaks in Graphviz's DOT language. */
  toDot(): string {
    return dotOf(this.#drawing);
  }
}

Object.defineProperty(Explanation.prototype, inspect.custom, {
  value(this: Explanation): string {
    return this.toString();
  },
});
