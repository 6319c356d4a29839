/** The rows of the table of runs: the roster's jobs, each with the values that the server has read for it. */

import { Signal } from '@lumino/signaling';
import { messageOf } from '../format';
import { type JobRef, type RunValues, refOf, type Summary } from '../model';
import type { Cells } from '../views/cells';

export interface Row extends Cells {
  job: Summary;
  run: { name: string; date: number; notebook: string; status: string; duration: number; code: string };
}

/** The first screen is asked for alone, so that it need not wait for the rest. */
const [FIRST_BATCH, BATCH] = [50, 500];

export function rowOf(job: Summary, values?: RunValues): Row {
  const { name, notebook, status, duration_s: duration } = job;
  const { params = {}, metrics = {}, results = {}, code } = values ?? {};
  const run = { name, date: job.created_s * 1000, notebook, status, duration, code: code ?? '' };
  return { job, run, params, metrics, results };
}

/** Asks for a job's values once, and again only while it runs or when its status has changed. */
export class Rows {
  /** Newest first; null until the jobs are known. It is the same array for as long as nothing has changed. */
  all: Row[] | null = null;
  /** How many jobs' values have not been asked for yet. */
  unread = 0;
  trouble = '';
  readonly changed = new Signal<this, void>(this);
  private jobs: Summary[] = [];
  /** By id. The `status` is the one that the job had when it was asked about. */
  private readonly known = new Map<string, { status: string; values?: RunValues }>();
  private hasNews = false;
  private isReading = false;

  constructor(private readonly read: (jobs: JobRef[]) => Promise<RunValues[]>) {}

  async update(jobs: Summary[]): Promise<void> {
    this.jobs = jobs;
    this.join();
    if (this.isReading) return;
    this.isReading = true;
    try {
      const due = jobs.filter((job) => job.status === 'Running' || this.known.get(job.id)?.status !== job.status);
      while (due.length) await this.readBatch(due.splice(0, this.known.size ? BATCH : FIRST_BATCH));
      this.trouble = '';
    } catch (error) {
      this.trouble = messageOf(error);
    }
    this.isReading = false;
    this.changed.emit();
  }

  private async readBatch(jobs: Summary[]): Promise<void> {
    const found = new Map((await this.read(jobs.map(refOf))).map((values) => [values.id, values]));
    for (const { id, status } of jobs) this.known.set(id, { status, values: found.get(id) });
    this.hasNews = true;
    this.join();
  }

  private join(): void {
    const isSame = (job: Summary, i: number) => {
      const before = this.all?.[i]?.job;
      return job.id === before?.id && job.status === before.status && job.duration_s === before.duration_s;
    };
    if (!this.hasNews && this.jobs.length === this.all?.length && this.jobs.every(isSame)) return;
    this.all = this.jobs.map((job) => rowOf(job, this.known.get(job.id)?.values));
    this.unread = this.jobs.filter((job) => !this.known.has(job.id)).length;
    this.hasNews = false;
    this.changed.emit();
  }
}
