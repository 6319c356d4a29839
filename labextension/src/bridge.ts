/** What the JupyterLab extension offers the widgets, which are loaded apart from it and may be of another release. */

import type { Job, JobRef, LogPage, LogQuery } from './model';

export interface Bridge {
  /** Null if the server has no such job: it is deleted, or the kernel is on another machine. */
  job(ref: JobRef): Promise<Job | null>;
  log(ref: JobRef, query: LogQuery): Promise<LogPage>;
  stop(ref: JobRef): Promise<void>;
  /** Shows a dialog. */
  debug(ref: JobRef): Promise<void>;
  openJob(ref: JobRef): Promise<void>;
  openTensorBoard(names: string[]): Promise<void>;
}

declare global {
  var jupyterTrainer: Bridge | undefined;
}
