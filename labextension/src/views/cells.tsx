/** What the tables of runs share: finding a cell's value, sorting by it, and the headings. */

import type { Column, RunValues, Small } from '../model';

/** A run's values, and under `run` what every run has, such as its name. */
export type Cells = Pick<RunValues, Column[0]> & { run: Record<string, Small> };
export type Key = [part: keyof Cells, name: string];
export type Order = { key: Key; sign: 1 | -1 };

export const PARTS = { metrics: 'Metrics', params: 'Inputs', results: 'Results' } as const;
const COLLATOR = new Intl.Collator('en', { numeric: true });

export function cellOf(cells: Cells, [part, name]: Key): Small | undefined {
  return Object.hasOwn(cells[part], name) ? cells[part][name] : undefined;
}

/** In either direction, numbers come before texts such as "nan", and runs that lack the value come last. */
export function sorted<T extends Cells>(rows: T[], { key, sign }: Order): T[] {
  const kind = (value: unknown) => (typeof value === 'number' ? 0 : value === undefined ? 2 : 1);
  return [...rows].sort((one, other) => {
    const [a, b] = [cellOf(one, key), cellOf(other, key)];
    if (kind(a) !== kind(b)) return kind(a) - kind(b);
    return sign * (kind(a) ? COLLATOR.compare(String(a), String(b)) : Number(a) - Number(b));
  });
}

export function textOf(value: Small | undefined): string {
  if (typeof value === 'number') return String(Number.isInteger(value) ? value : Number(value.toPrecision(5)));
  return value === undefined ? '–' : value === null ? 'None' : String(value);
}

interface HeadingProps {
  column: Key;
  order?: Order;
  onSort(order: Order): void;
}

export function Heading({ column, order, onSort }: HeadingProps) {
  const sign = String(order?.key) === String(column) ? order?.sign : undefined;
  return (
    <th scope="col" aria-sort={sign && (sign > 0 ? 'ascending' : 'descending')}>
      <button
        type="button"
        title={`Sort by ${column[1]}`}
        onClick={() => onSort({ key: column, sign: sign === 1 ? -1 : 1 })}
      >
        {column[1]}
      </button>
    </th>
  );
}

/** The headings above those of the `columns`, which say what kind of value each has. */
export function PartHeadings({ columns }: { columns: Column[] }) {
  return (
    <>
      {[...new Set(columns.map(([part]) => part))].map((part) => (
        <th key={part} scope="colgroup" colSpan={columns.filter((column) => column[0] === part).length}>
          {PARTS[part]}
        </th>
      ))}
    </>
  );
}

export function Value({ value }: { value: Small | undefined }) {
  return (
    <td class={value === undefined ? 'jt-value jt-dim' : 'jt-value'} title={String(value ?? '')}>
      {textOf(value)}
    </td>
  );
}
