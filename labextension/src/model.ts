/** What the Python side sends, and a few questions about it. */

import type { Comparison, JobRef, LogPage, Run, Summary } from './json_types';

export type * from './json_types';

/** `instance` is "all" or a rank's number. With `until`, the page ends at the line of that number. */
export interface LogQuery {
  instance: string;
  search: string;
  until: number | null;
}

export type LogLine = LogPage['lines'][number];
export type Column = Comparison['columns'][number];
export type Small = Run['params'][string];

export function allEnded({ runs }: Comparison): boolean {
  return runs.every(hasEnded);
}

export function hasEnded(job: Pick<Summary, 'status'>): boolean {
  return job.status !== 'Created' && job.status !== 'Running';
}

export function refOf({ name, id }: JobRef): JobRef {
  return { name, id };
}
