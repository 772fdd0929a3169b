import type { History } from './report';

const [LEFT, TOP, WIDTH, HEIGHT] = [60, 30, 560, 290];

/** Both curves, in SVG. */
export function plotOf({ losses, heldOutLosses }: History): string {
  const curves = [
    {
      name: 'training',
      colour: '#1f77b4',
      points: losses.map((loss, i) => ({ step: i + 1, loss })),
    },
    { name: 'held out', colour: '#d95f02', points: heldOutLosses },
  ].filter(({ points }) => points.length > 0);
  const all = curves.flatMap(({ points }) => points.map(({ loss }) => loss));
  const [low, high] = [Math.min, Math.max].map((pick) =>
    all.reduce((a, b) => pick(a, b), all[0] ?? 0),
  );
  const x = (step: number): string => (LEFT + (WIDTH * step) / (losses.length || 1)).toFixed(1);
  const y = (loss: number): string =>
    (TOP + (HEIGHT * (high - loss)) / (high - low || 1)).toFixed(1);
  const quarters = [0, 0.25, 0.5, 0.75, 1];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${LEFT + WIDTH + 30} ${TOP + HEIGHT + 45}" font-family="sans-serif" font-size="12">`,
    '<rect width="100%" height="100%" fill="white"/>',
    ...quarters
      .map((share) => low + share * (high - low))
      .map(
        (loss) =>
          `<path d="M${LEFT} ${y(loss)}h${WIDTH}" stroke="#ddd"/><text x="${LEFT - 8}" y="${y(loss)}" dy="4" text-anchor="end">${loss.toFixed(3)}</text>`,
      ),
    ...quarters
      .map((share) => Math.round(share * losses.length))
      .map(
        (step) =>
          `<text x="${x(step)}" y="${TOP + HEIGHT + 18}" text-anchor="middle">${step}</text>`,
      ),
    `<text x="${LEFT + WIDTH / 2}" y="${TOP + HEIGHT + 36}" text-anchor="middle">step</text>`,
    ...curves.map(({ name, colour, points }, i) => {
      const line = points.map(({ step, loss }) => `${x(step)},${y(loss)}`).join(' ');
      return `<polyline points="${line}" fill="none" stroke="${colour}" stroke-width="1.5"/><text x="${LEFT + 110 * i}" y="18" fill="${colour}">${name} loss</text>`;
    }),
    '</svg>\n',
  ].join('\n');
}
