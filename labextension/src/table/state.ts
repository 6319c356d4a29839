/** What the user has chosen in the table of runs. It is plain JSON, which JupyterLab keeps over a reload. */

import type { Order } from '../views/cells';
import type { Choices } from './columns';
import type { Dates } from './filter';

export interface TableState {
  text: string;
  dates: Dates;
  order: Order;
  choices: Choices;
  /** The jobs' ids, in the order of their colours. */
  ticked: string[];
}

export const AT_FIRST: TableState = {
  text: '',
  dates: { period: 'Any date', from: '', to: '' },
  order: { key: ['run', 'date'], sign: -1 },
  choices: {},
  ticked: [],
};

export function withTicks(ticked: string[], ids: string[], isOn: boolean): string[] {
  const changed = new Set(ids);
  return isOn ? [...new Set([...ticked, ...ids])] : ticked.filter((id) => !changed.has(id));
}
