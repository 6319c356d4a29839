/** Which inputs, metrics and results get a column. Unrelated runs have hundreds between them. */

import type { Column, Small } from '../model';
import { type Key, textOf } from '../views/cells';
import type { Row } from './rows';

export interface Candidate {
  column: Column;
  /** How many of the rows have a value for it. */
  count: number;
  /** Whether those values differ. */
  varies: boolean;
  /** Whether it is a result that only repeats an input or a metric. */
  repeats: boolean;
  /** The characters that its values need. */
  width: number;
}

/** By `String(column)`: whether the user has asked to see it or not to. */
export type Choices = Record<string, boolean>;

const MOST = { params: 5, metrics: 6, results: 3 } as const;

/** Lists all that the rows have, part by part, and within a part those first that tell most rows apart. */
export function candidatesOf(rows: Row[]): Candidate[] {
  return (['metrics', 'params', 'results'] as const).flatMap((part) => {
    const found = new Map<string, Candidate & { first: Small | undefined }>();
    for (const row of rows) {
      for (const name in row[part]) {
        const value = row[part][name];
        let each = found.get(name);
        if (!each) {
          each = { column: [part, name], count: 0, varies: false, repeats: part === 'results', width: 0, first: value };
          found.set(name, each);
        }
        each.count += 1;
        each.varies ||= value !== each.first;
        each.repeats &&= value === row.params[name] || value === row.metrics[name];
        if (!each.width || value !== each.first) each.width = Math.max(each.width, textOf(value).length);
      }
    }
    return [...found.values()].sort((a, b) => Number(b.varies) - Number(a.varies) || b.count - a.count);
  });
}

/** Takes the first few of each part, but for inputs that are the same in all of several rows, and then the choices. */
export function shownAmong(candidates: Candidate[], rows: number, choices: Choices, sortedBy: Key): Candidate[] {
  const room: Record<Column[0], number> = { ...MOST };
  return candidates.filter(({ column, count, varies, repeats }) => {
    const isDull = repeats || (column[0] === 'params' && !varies && count === rows && rows > 1);
    const isUsual = !isDull && room[column[0]]-- > 0;
    return choices[String(column)] ?? (isUsual || String(column) === String(sortedBy));
  });
}
