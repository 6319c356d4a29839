/** Which rows the table shows, by words and by date. */

import { dateText } from '../format';
import type { Small } from '../model';
import { textOf } from '../views/cells';
import type { Row } from './rows';

export const PERIODS = ['Any date', 'Last 24 hours', 'Today', 'Yesterday', 'Last 7 days', 'Between'] as const;

/** `from` and `to` are days such as "2030-01-31", or empty. Both are included, and count only for "Between". */
export interface Dates {
  period: (typeof PERIODS)[number];
  from: string;
  to: string;
}

const DAY_MS = 86_400_000;
const CONDITION = /^([^<>=!]+)(<=|>=|!=|==?|<|>)(.*)$/;

/**
 * Keeps the rows that fit all words. A word is looked for in a run's texts, "-word" leaves those runs out, and
 * "loss<0.3" or "lr=1e-3" compares a value.
 */
export function filtered(rows: Row[], text: string, dates: Dates, now = new Date()): Row[] {
  const words = text
    .toLowerCase()
    .replace(/\s*(<=|>=|!=|==?|<|>)\s*/g, '$1')
    .split(/\s+/);
  const tests = words.filter((word) => word && word !== '-').map(testFor);
  const [start, end] = limitsOf(dates, now);
  return rows.filter((row) => row.run.date >= start && row.run.date < end && tests.every((fits) => fits(row)));
}

function testFor(word: string): (row: Row) => boolean {
  if (word.startsWith('-') && word.length > 1) {
    const fits = testFor(word.slice(1));
    return (row) => !fits(row);
  }
  const [, name, operator, wanted] = CONDITION.exec(word) ?? [];
  if (!name || !operator) return (row) => wordsOf(row).includes(word);
  // Until a value has been typed, any will do.
  return (row) => valuesNamed(row, name).some((value) => !wanted || holds(value, operator, wanted));
}

const searched = new WeakMap<Row, string>();

function wordsOf(row: Row): string {
  let words = searched.get(row);
  if (words === undefined) {
    const { name, notebook, status, code, date } = row.run;
    const texts = Object.values(row.params).filter((value) => typeof value === 'string');
    words = [name, notebook, status, code, dateText(date), row.job.backend, ...texts].join(' ').toLowerCase();
    searched.set(row, words);
  }
  return words;
}

/** A field such as "config.lr" is also found by its last part. */
function valuesNamed({ run, params, metrics, results }: Row, wanted: string): Small[] {
  const [found, ending] = [[] as Small[], `.${wanted}`];
  for (const part of [{ ...run, date: dateText(run.date).slice(0, 10) }, params, metrics, results] as Row['params'][]) {
    for (const name in part) {
      const lower = name.toLowerCase();
      if (lower === wanted || lower.endsWith(ending)) found.push(part[name] ?? null);
    }
  }
  return found;
}

function holds(value: Small, operator: string, wanted: string): boolean {
  const [text, isNumeric] = [textOf(value).toLowerCase(), !Number.isNaN(Number(wanted))];
  const isEqual = text === wanted || value === Number(wanted);
  if (operator === '!=') return !isEqual;
  if (isEqual && operator.endsWith('=')) return true;
  // A loss of "nan" is neither below nor above a number.
  if (isNumeric !== (typeof value === 'number')) return false;
  const [a, b] = isNumeric ? [Number(value), Number(wanted)] : [text, wanted];
  return operator.startsWith('<') ? a < b : operator.startsWith('>') && a > b;
}

/** Days begin at the browser's midnight. */
function limitsOf({ period, from, to }: Dates, now: Date): [start: number, end: number] {
  const midnight = (day: Date, later = 0) => +new Date(day.getFullYear(), day.getMonth(), day.getDate() + later);
  switch (period) {
    case 'Last 24 hours':
      return [+now - DAY_MS, Infinity];
    case 'Today':
      return [midnight(now), Infinity];
    case 'Yesterday':
      return [midnight(now, -1), midnight(now)];
    case 'Last 7 days':
      return [midnight(now, -6), Infinity];
    case 'Between':
      return [
        from ? midnight(new Date(`${from}T12:00`)) : -Infinity,
        to ? midnight(new Date(`${to}T12:00`), 1) : Infinity,
      ];
    default:
      return [-Infinity, Infinity];
  }
}
