// node bench/chart.mjs TIMES.json > CHART.svg
//
// Draws the dense grid of a benchmark's JSON, a panel for each pass and head dim.
import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { teraflops, TITLES } from './report.mjs';
import { WORKLOADS } from './workloads.mjs';

const COLOURS = { auto: '#d9480f', cudnn: '#1971c2', fa2: '#adb5bd' };
const PASSES = ['forward', 'backward'];
const PANEL = { width: 310, height: 150, left: 40, top: 70, across: 320, down: 215 };
const [BAR, GRID_STEP] = [13, 200];

const escaped = (text) => String(text).replace(/[<>&"]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const label = (x, y, words, anchor = 'middle') =>
  `<text x="${x}" y="${y}" text-anchor="${anchor}">${escaped(words)}</text>`;
const box = (x, y, width, height, fill) =>
  `<rect x="${x}" y="${y}" width="${width}" height="${height}" fill="${fill}"/>`;

function panel(rows, pass, sides, most) {
  const { width, height } = PANEL;
  const heightOf = (speed) => Math.round((height * speed) / most);
  const parts = [label(width / 2, -8, `${pass}, head dim ${rows[0].dim}`)];
  for (let speed = 0; speed <= most; speed += GRID_STEP)
    parts.push(box(0, height - heightOf(speed), width, 1, '#e9ecef'));
  rows.forEach((row, i) => {
    const centre = Math.round((width * (i + 0.5)) / rows.length);
    sides.forEach((side, place) => {
      const bar = heightOf(teraflops(row, side, pass));
      const x = centre + (place - sides.length / 2) * BAR;
      parts.push(box(x, height - bar, BAR - 1, bar, COLOURS[side]));
    });
    parts.push(label(centre, height + 14, `${row.length / 1024}k`));
    if (row.causal) parts.push(label(centre, height + 27, 'causal'));
  });
  return parts.join('');
}

export function chart({ gpu, rows: all }) {
  const dense = WORKLOADS.filter(({ suite }) => suite === 'dense');
  const rows = dense.map((workload) => {
    const row = all?.find(({ suite, name }) => suite === 'dense' && name === workload.name);
    if (!row)
      throw new Error(`Expected the times of the dense suite, but "${workload.name}" has none.`);
    return { ...workload, times: row.times };
  });
  const sides = Object.keys(COLOURS).filter((side) => rows[0].times[side]);
  const speeds = rows.flatMap((row) =>
    sides.flatMap((side) => PASSES.map((pass) => teraflops(row, side, pass))),
  );
  const most = Math.ceil(Math.max(...speeds) / GRID_STEP) * GRID_STEP;
  const dims = [...new Set(rows.map(({ dim }) => dim))];
  const { left, top, across, down } = PANEL;
  const [width, height] = [left + dims.length * across, top + PASSES.length * down - 25];

  const parts = [box(0, 0, width, height, 'white')];
  parts.push(label(left, 25, `TFLOP/s by length, in bfloat16, on one ${gpu}`, 'start'));
  sides.forEach((side, place) => {
    const x = width - 100 * (sides.length - place);
    parts.push(box(x, 15, BAR, BAR, COLOURS[side]), label(x + 18, 25, TITLES[side], 'start'));
  });
  PASSES.forEach((pass, line) => {
    const y = top + line * down;
    for (let speed = 0; speed <= most; speed += GRID_STEP)
      parts.push(
        label(left - 5, y + 4 + Math.round(PANEL.height * (1 - speed / most)), speed, 'end'),
      );
    dims.forEach((dim, column) => {
      const own = rows.filter((row) => row.dim === dim);
      const place = `translate(${left + column * across} ${y})`;
      parts.push(`<g transform="${place}">${panel(own, pass, sides, most)}</g>`);
    });
  });
  const frame = `viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="12"`;
  return `<svg xmlns="http://www.w3.org/2000/svg" ${frame}>\n${parts.join('\n')}\n</svg>\n`;
}

if (process.argv[1] === fileURLToPath(import.meta.url))
  process.stdout.write(chart(JSON.parse(readFileSync(process.argv[2] ?? 0, 'utf8'))));
