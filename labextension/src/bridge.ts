/** What the JupyterLab extension offers the widgets, which are loaded apart from it and may be of another release. */

import type { Comparison, Fetched, FilePage, Job, JobRef, LogPage, LogQuery } from './model';

export interface Bridge {
  /** Null if the server has no such job: it is deleted, or the kernel is on another machine. */
  job(ref: JobRef): Promise<Job | null>;
  log(ref: JobRef, query: LogQuery): Promise<LogPage>;
  files?(ref: JobRef, search: string): Promise<FilePage>;
  fetchFile?(ref: JobRef, path: string): Promise<Fetched>;
  stop(ref: JobRef): Promise<void>;
  resume?(ref: JobRef): Promise<void>;
  answer?(ref: JobRef, ticket: string, text: string): Promise<void>;
  /** Into the notebook's present kernel. Gives text for the user. */
  pull?(ref: JobRef): Promise<string>;
  /** Without the jobs that the server does not have. */
  comparison?(refs: JobRef[]): Promise<Comparison>;
  /** Shows a dialog. */
  debug(ref: JobRef): Promise<void>;
  openJob(ref: JobRef): Promise<void>;
  openTensorBoard(names: string[]): Promise<void>;
}

declare global {
  var jupyterTrainer: Bridge | undefined;
}
