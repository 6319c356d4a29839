/** Small line charts, in SVG so that they follow the theme. */

import { extent, least, nice, tickStep, ticks } from 'd3-array';
import { useState } from 'preact/hooks';
import { short } from '../format';
import type { Chart } from '../model';

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [280, 120, 40, 10, 8, 18];
type Range = [number, number];

interface Props {
  charts: Chart[];
  /** Shows a value on the x axis. */
  formatX(x: number, step: number): string;
  startsAtZero?: boolean;
  /** All lines' names in the order of their colours, where something else is the legend. */
  names?: string[];
  /** The line that stands out. */
  pointed?: string;
}

const COLOURS = ['blue', 'orange', 'green', 'magenta', 'cyan', 'red', 'yellow', 'black'];
const GOLDEN_ANGLE = 137.5;

/** The style that gives a line its colour. */
export function lineColour(index: number) {
  const name = COLOURS[index];
  const usual = name === 'orange' ? '#f07c22' : `var(--jt-ansi-${name})`;
  return { '--jt-line': name ? usual : `hsl(${index * GOLDEN_ANGLE} 55% ${index % 2 ? 45 : 62}%)` };
}

export function Charts({ charts, ...rest }: Props) {
  const order = rest.names ?? [...new Set(charts.flatMap((chart) => chart.lines.map((line) => line.name)))].sort();
  const shown = rest.names ? charts.filter(isCurve) : [...charts.filter(isCurve), ...charts.filter((c) => !isCurve(c))];
  return (
    <div class="jt-charts">
      {shown.map((chart) => (
        <Figure key={chart.name} chart={chart} order={order} {...rest} />
      ))}
    </div>
  );
}

/** What has been reported only once, such as a total, is shown as a number. */
export function isCurve(chart: Chart) {
  return chart.lines.some((line) => line.points.length > 1);
}

function range(values: number[]): Range {
  const [low = 0, high = 1] = extent(values);
  const margin = low === high ? Math.abs(low) / 10 || 1 : 0;
  return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
}

function scale([low, high]: Range, from: number, to: number) {
  return (value: number) => from + ((value - low) / (high - low)) * (to - from);
}

function Figure({
  chart,
  order,
  names,
  pointed,
  formatX,
  startsAtZero,
}: Omit<Props, 'charts'> & { chart: Chart; order: string[] }) {
  const [pointer, setPointer] = useState<number | null>(null);
  const points = chart.lines.flatMap((line) => line.points);
  const xs = range(points.map(([x]) => x));
  const ys = nice(...range([...points.map(([, y]) => y), ...(startsAtZero ? [0] : [])]), 3) as Range;
  const [x, y] = [scale(xs, LEFT, WIDTH - RIGHT), scale(ys, HEIGHT - BOTTOM, TOP)];
  const marked = chart.lines.map((line) =>
    pointer === null ? line.points.at(-1) : least(line.points, (point) => Math.abs(x(point[0]) - pointer)),
  );
  const onPointerMove = (event: PointerEvent) => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    setPointer(((event.clientX - box.left) / box.width) * WIDTH);
  };
  return (
    <figure class="jt-chart" data-is-curve={isCurve(chart)}>
      <figcaption>
        <b title={chart.name}>{chart.name}</b>
        {pointer !== null && marked[0] && <span class="jt-dim">at {formatX(marked[0][0], 1)}</span>}
      </figcaption>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        role="img"
        aria-label={`Chart of ${chart.name}`}
        onPointerMove={onPointerMove}
        onPointerLeave={() => setPointer(null)}
      >
        {ticks(...ys, 3).map((tick) => (
          <g key={tick} transform={`translate(0 ${y(tick)})`}>
            <line x1={LEFT} x2={WIDTH - RIGHT} />
            <text x={LEFT - 5} dy="0.32em" text-anchor="end">
              {short(tick, tickStep(...ys, 3))}
            </text>
          </g>
        ))}
        {ticks(...xs, Math.min(4, Math.ceil(xs[1] - xs[0]))).map((tick) => (
          <text key={tick} x={x(tick)} y={HEIGHT - 4} text-anchor="middle">
            {formatX(tick, tickStep(...xs, 4))}
          </text>
        ))}
        {chart.lines.map((line, i) => {
          const mark = marked[i];
          return (
            <g
              key={line.name}
              data-run={line.name}
              style={lineColour(order.indexOf(line.name))}
              data-is-faint={!!pointed && pointed !== line.name}
            >
              <title>{line.name}</title>
              <polyline
                points={line.points.map((point) => `${x(point[0]).toFixed(1)},${y(point[1]).toFixed(1)}`).join(' ')}
              />
              {mark && <circle cx={x(mark[0])} cy={y(mark[1])} r="2.5" />}
            </g>
          );
        })}
      </svg>
      <div class="jt-legend">
        {chart.lines.map(
          (line, i) =>
            (!names || chart.lines.length <= COLOURS.length || line.name === pointed) && (
              <span key={line.name} style={lineColour(order.indexOf(line.name))}>
                {order.length > 1 && !names && <span class="jt-dim">{line.name}</span>}{' '}
                {pointer === null ? line.last : marked[i]?.[1]}
              </span>
            ),
        )}
      </div>
    </figure>
  );
}
