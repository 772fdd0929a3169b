// Runs collectives beside other kernels. A gather or a send starts where it was, or earlier, and is
// waited for only where its result is used. So `fullyShard` gathers the next layer's weights under this
// layer's products, and a ring passes its keys under the attention to the last ones.
//
// Collectives keep their order, because another rank's graph may begin and end at other ops.
import type { View } from '../../backend/view';
import type { Ranks } from '../../backend/world/collective';
import { definitions, type Op } from '../../core/dispatch/registry';
import { collectiveWait } from '../../ops/collectives';
import { nodeOf, type GraphNode } from '../graph/node';
import { Footprint } from './task';

/** What is gathered ahead may be this multiple of the largest gather: a weight, with its bias and a norm's. */
const PREFETCHED = 1.25;

const canOverlap = ({ op, args }: GraphNode): boolean =>
  'overlaps' in op.schema && !args.overlaps && (args.ranks as Ranks).length > 1;
const isGather = (node: GraphNode): boolean => node.op.name === 'allGather' && canOverlap(node);
const bytesOf = ({ out }: GraphNode): number => (out as View).storage.bytes;

function waitFor({ args: { x, ranks }, out, device }: GraphNode): GraphNode {
  const op = definitions.get(collectiveWait) as Op;
  return nodeOf({ op, device, args: { x: out, ranks, source: x }, out: [] });
}

/**
 * The next gathers that can start before `nodes[first]`, with the casts that feed them under autocast.
 * Those in `moved` have started already.
 */
function prefetches(
  nodes: readonly GraphNode[],
  first: number,
  moved: ReadonlySet<GraphNode>,
  room: number,
): GraphNode[] {
  const [found, passed] = [new Array<GraphNode>(), new Footprint()];
  let casts: GraphNode[] = [];
  for (let place = first; place < nodes.length; place++) {
    const node = nodes[place];
    if (moved.has(node)) continue;
    const isFree = !passed.conflictsWith(node);
    const feeders = casts.filter((cast) => new Footprint().add(cast).conflictsWith(node));
    if (node.op.ordered) {
      if (!isGather(node) || !isFree || (room -= bytesOf(node)) < 0) break;
      found.push(...feeders, node);
      passed.add(node);
      casts = casts.filter((cast) => !feeders.includes(cast));
    } else if (node.op.name === 'cast' && isFree && feeders.length === 0) casts.push(node);
    else passed.add(node);
  }
  return found;
}

export function withOverlap(nodes: readonly GraphNode[]): readonly GraphNode[] {
  if (!nodes.some(canOverlap)) return nodes;
  const largest = nodes.filter(isGather).reduce((most, node) => Math.max(most, bytesOf(node)), 0);
  const [result, moved] = [new Array<GraphNode>(), new Set<GraphNode>()];
  let [waits, busy] = [new Array<GraphNode>(), new Footprint()];
  const emit = (node: GraphNode): void => {
    if (!canOverlap(node)) return void result.push(node);
    result.push({ ...node, args: { ...node.args, overlaps: true } });
    waits.push(waitFor(node));
    busy.add(node);
  };
  nodes.forEach((node, place) => {
    if (moved.has(node)) return;
    // NCCL's collectives share a stream, so waiting for one is waiting for all.
    if (busy.conflictsWith(node)) {
      result.push(...waits);
      [waits, busy] = [[], new Footprint()];
      for (const early of prefetches(nodes, place, moved, PREFETCHED * largest)) {
        moved.add(early);
        emit(early);
      }
    }
    if (!moved.has(node)) emit(node);
  });
  return [...result, ...waits];
}
