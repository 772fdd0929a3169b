// A GPU that has been waited for would stay idle while a long body runs. So where the same graph runs call
// after call, its head is launched as soon as the body has passed those ops. The head writes only
// temporaries, so if the call then needs another graph, that one simply runs from its start.
import type { Graph } from '../graph/graph';
import type { Bindings } from './bindings';

export class EarlyLaunch {
  private latest: Graph | undefined;
  private streak = 0;
  /** The streak that it takes. It doubles with each head that ran in vain. */
  private required = 2;
  /** The graph that the next launch is expected to run. */
  expected: Graph | undefined;
  private hasStarted = false;

  start(bindings: Bindings): void {
    this.hasStarted = this.expected?.runHead(bindings) ?? false;
  }

  /** Ends the expectation, and gives the graph whose head has run. */
  take(): Graph | undefined {
    const started = this.hasStarted ? this.expected : undefined;
    [this.expected, this.hasStarted] = [undefined, false];
    return started;
  }

  note(graph: Graph, started: Graph | undefined): void {
    if (started && started !== graph) this.required *= 2;
    this.streak = graph === this.latest ? this.streak + 1 : 1;
    this.latest = graph;
    if (this.streak >= this.required) this.expected = graph;
  }
}
