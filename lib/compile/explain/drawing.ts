// Graphs and breaks as boxes and arrows, in Mermaid and in DOT.
import { formatShape } from '../../backend/errors';
import type { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import { listOf } from '../../core/dispatch/arguments';
import { mapViews, type GraphNode } from '../graph/node';
import type { Stage } from './stage';

interface Box {
  readonly id: string;
  readonly lines: readonly string[];
  readonly isInput?: boolean;
}

type Arrow = readonly [from: string, to: string];

interface Group {
  readonly id: string;
  readonly title: string;
  readonly boxes: readonly Box[];
  readonly arrows: readonly Arrow[];
}

/** One group for each stage, in order. */
export type Drawing = readonly Group[];

const typeOf = ({ dtype, shape }: View): string => `${dtype} ${formatShape(shape)}`;

/** An arrow goes to each op from whatever last wrote each of its arguments. */
function flowOf(id: string, nodes: readonly GraphNode[]): Pick<Group, 'boxes' | 'arrows'> {
  const boxes: Box[] = [];
  const arrows: Arrow[] = [];
  const writers = new Map<Storage, string>();
  const add = (lines: string[], isInput = false): string =>
    boxes[boxes.push({ id: `${id}n${boxes.length}`, lines, isInput }) - 1].id;
  for (const { op, args, out, writes } of nodes) {
    const sources = new Set<string>();
    mapViews(Object.values(args), (view) => {
      const source = writers.get(view.storage) ?? add([typeOf(view)], true);
      writers.set(view.storage, source);
      sources.add(source);
    });
    const box = add([op.name, ...listOf(out).map(typeOf)]);
    for (const source of sources) arrows.push([source, box]);
    for (const storage of writes) writers.set(storage, box);
  }
  return { boxes, arrows };
}

export function drawingOf(stages: readonly Stage[]): Drawing {
  let [graphs, breaks] = [0, 0];
  return stages.map((stage, i) => {
    const id = `s${i}`;
    if ('nodes' in stage) return { id, title: `Graph ${++graphs}`, ...flowOf(id, stage.nodes) };
    const box = { id: `${id}n0`, lines: [stage.reason, `${stage.file}:${stage.line}`] };
    return { id, title: `Break ${++breaks}`, boxes: [box], arrows: [] };
  });
}

/** Files and custom ops have their users' names, which must not be read as markup. */
function mermaidLabel(lines: readonly string[]): string {
  const escape = (line: string): string =>
    line.replace(/[^\p{L}\p{N} ,./()[\]-]/gu, (character) => `#${character.codePointAt(0)};`);
  return `"${lines.map(escape).join('<br>')}"`;
}

export function mermaidOf(drawing: Drawing): string {
  const lines = drawing.flatMap(({ id, title, boxes, arrows }, i) => [
    `subgraph ${id} ["${title}"]`,
    ...boxes.map(({ id, lines, isInput }) =>
      isInput ? `  ${id}([${mermaidLabel(lines)}])` : `  ${id}[${mermaidLabel(lines)}]`,
    ),
    ...arrows.map(([from, to]) => `  ${from} --> ${to}`),
    'end',
    ...(i > 0 ? [`${drawing[i - 1].id} -.-> ${id}`] : []),
  ]);
  return ['flowchart TD', ...lines].join('\n  ');
}

function dotLabel(lines: readonly string[]): string {
  const escape = (line: string): string =>
    line.replace(/["\\]/g, '\\$&').replace(/[&\p{Cc}]/gu, (mark) => `&#${mark.codePointAt(0)};`);
  return `"${lines.map(escape).join('\\n')}"`;
}

export function dotOf(drawing: Drawing): string {
  const groups = drawing.filter(({ boxes }) => boxes.length > 0);
  const lines = groups.flatMap(({ id, title, boxes, arrows }, i) => [
    `subgraph cluster_${id} {`,
    `  label="${title}";`,
    ...boxes.map(
      ({ id, lines, isInput }) =>
        `  ${id} [label=${dotLabel(lines)}, shape=${isInput ? 'ellipse' : 'box'}];`,
    ),
    ...arrows.map(([from, to]) => `  ${from} -> ${to};`),
    '}',
    ...(i > 0 ? [`${groups[i - 1].boxes.at(-1)?.id} -> ${boxes[0].id} [style=dashed];`] : []),
  ]);
  return `${['digraph {', ...lines].join('\n  ')}\n}`;
}
