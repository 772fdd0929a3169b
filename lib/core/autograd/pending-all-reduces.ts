// Where ranks use one tensor on different data, each finds only a term of its gradient. The terms
// are summed as late as can be: those of one tensor at once, and those of leaves in buckets.
import { BYTES } from '../../backend/view';
import { job } from '../../backend/world/world';
import type { Source, Tensor } from '../tensor';
import { isLeaf, type AllReduce } from './history';

interface Bucket {
  readonly allReduce: AllReduce;
  /** The source that it is for, or what its leaves have in common. */
  readonly key: Source | string;
  readonly terms: Map<Source, Tensor>;
  bytes: number;
}

export class PendingAllReduces {
  private readonly open = new Set<Bucket>();
  private readonly started: (() => void)[] = [];

  /** `deliver` takes each sum. */
  constructor(private readonly deliver: (source: Source, sum: Tensor) => void) {}

  /** Takes over the handle `term`. */
  add(source: Source, term: Tensor, allReduce: AllReduce): void {
    const key = isLeaf(source) ? `${term.dtype} ${term.device}` : source;
    const bucket = [...this.open].find(
      (open) => open.allReduce === allReduce && open.key === key,
    ) ?? {
      ...{ allReduce, key },
      ...{ terms: new Map<Source, Tensor>(), bytes: 0 },
    };
    this.open.add(bucket);
    const earlier = bucket.terms.get(source);
    bucket.terms.set(source, earlier ? earlier.add(term) : term);
    if (earlier) for (const spent of [earlier, term]) spent.dispose();
    else bucket.bytes += term.numel() * BYTES[term.dtype];
    if (isLeaf(source) && bucket.bytes >= job.bucketBytes) this.started.push(this.start(bucket));
  }

  /** Delivers the sums for the outputs of an op whose derivative comes next. */
  finishFor(outputs: readonly Source[]): void {
    for (const bucket of this.open)
      if (outputs.includes(bucket.key as Source)) this.start(bucket)();
  }

  finishAll(): void {
    for (const bucket of this.open) this.started.push(this.start(bucket));
    for (const finish of this.started) finish();
  }

  private start(bucket: Bucket): () => void {
    this.open.delete(bucket);
    const [sources, terms] = [[...bucket.terms.keys()], [...bucket.terms.values()]];
    const sums = bucket.allReduce.start(terms);
    for (const term of terms) term.dispose();
    return () => sums().forEach((sum, i) => this.deliver(sources[i], sum));
  }
}
