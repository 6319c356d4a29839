/** The list of jobs, kept fresh by one poll for the whole page. */

import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';
import { messageOf } from '../format';
import { hasEnded, type Session, type Summary, type Warm } from '../model';
import type { Api } from './api';

export class Roster {
  /** Newest first; null until the first answer. */
  jobs: Summary[] | null = null;
  warm: Warm[] = [];
  sessions: Session[] = [];
  trouble = '';
  readonly changed = new Signal<this, void>(this);
  /** Not for a sweep's trials, which are told of together. */
  readonly ended = new Signal<this, Summary>(this);
  readonly sweepEnded = new Signal<this, Summary[]>(this);
  /** By sweep: when the first of the trials was sent that have been seen to wait, run or end since it was last told. */
  private readonly untold = new Map<string, number>();
  private asked = 0;
  private answered = 0;
  private readonly poll = new Poll({
    name: 'jupyter-trainer:jobs',
    factory: () => this.fetch(),
    frequency: { interval: 2000, backoff: true, max: 30_000 },
    standby: 'when-hidden',
  });

  constructor(private readonly api: Api) {}

  async refresh(): Promise<void> {
    await this.poll.refresh();
    await this.poll.tick;
  }

  private tellEnds(before: Summary[], jobs: Summary[]): void {
    const known = new Set(before.filter(hasEnded).map((job) => job.id));
    for (const job of jobs.filter(({ id }) => !known.has(id))) {
      if (job.sweep) this.untold.set(job.sweep, Math.min(job.created_s, this.untold.get(job.sweep) ?? Infinity));
      else if (hasEnded(job)) this.ended.emit(job);
    }
    for (const [sweep, since] of this.untold) {
      const trials = jobs.filter((job) => job.sweep === sweep && job.created_s >= since);
      if (!trials.every(hasEnded)) continue;
      this.untold.delete(sweep);
      if (trials.length) this.sweepEnded.emit(trials.reverse());
    }
  }

  private async fetch(): Promise<void> {
    try {
      const asked = ++this.asked;
      const { jobs, warm, sessions } = await this.api.jobs();
      // A refresh does not wait for the poll, and an older answer would have a job end twice.
      if (asked < this.answered) return;
      this.answered = asked;
      const before = this.jobs;
      [this.jobs, this.warm, this.sessions, this.trouble] = [jobs, warm, sessions, ''];
      this.tellEnds(before ?? jobs, jobs);
    } catch (error) {
      this.trouble = messageOf(error);
      throw error;
    } finally {
      this.changed.emit();
    }
  }
}
