// Made by scripts/typescript-types from jupyter_trainer/jobs/json_types.py. Do not edit.

export type Status = 'Created' | 'Running' | 'Complete' | 'Failed' | 'Stopped';

/** The id tells a job from a later one of the same name. */
export type JobRef = {
  name: string;
  id: string;
};

/** A job `is_held` while it waits for a debugger. Its `work` is "cell", "function" or "command". `sweep` names the sweep of which it is a trial, if any. */
export type Summary = {
  name: string;
  id: string;
  status: Status;
  backend: string;
  reason: string;
  progress: number | null;
  is_held: boolean;
  attempt: number;
  work: string;
  notebook: string;
  sweep: string;
  nodes: number;
  nproc: number;
  gpus: number;
  created: string;
  created_s: number;
  duration_s: number;
};

export type GpuUsage = {
  load: number | null;
  memory: number | null;
  memory_total: number | null;
};

export type Usage = {
  cpu: number | null;
  memory: number | null;
  gpus: Array<GpuUsage>;
};

export type Instance = {
  name: string;
  role: string;
  status: Status;
  node: string | null;
  usage: Usage | null;
};

/** The `last` value is text, since JSON has no NaN. */
export type Line = {
  name: string;
  points: Array<[number, number]>;
  last: string;
};

export type Chart = {
  name: string;
  lines: Array<Line>;
};

export type Event = {
  time: number;
  kind: string;
  text: string;
};

/** A job waits for a line of input. The answer must name the `ticket`. */
export type Question = {
  ticket: string;
  text: string;
  is_password: boolean;
};

export type Job = {
  name: string;
  id: string;
  status: Status;
  backend: string;
  reason: string;
  progress: number | null;
  is_held: boolean;
  attempt: number;
  work: string;
  notebook: string;
  sweep: string;
  nodes: number;
  nproc: number;
  gpus: number;
  created: string;
  created_s: number;
  duration_s: number;
  question: Question | null;
  is_remote: boolean;
  image: string | null;
  bytes_sent: number;
  instances: Array<Instance>;
  charts: Array<Chart>;
  chart_hints: Array<string>;
  loads: Array<Chart>;
  events: Array<Event>;
};

/** Each line is its number, its rank (null for pip) and its text. `matches` counts those up to the page's end and `later` those after it. `next_until` gives the next page. */
export type LogPage = {
  lines: Array<[number, number | null, string]>;
  total: number;
  matches: number;
  later?: number;
  next_until?: number;
};

export type WrittenFile = {
  path: string;
  bytes: number;
  is_here: boolean;
};

/** `total` also counts the files for which the page has no room. */
export type FilePage = {
  files: Array<WrittenFile>;
  total: number;
};

/** It has `said` the notes and warnings that a cell would have shown. */
export type Fetched = {
  said: Array<string>;
};

/** These tell one run from another. Runs with the same `code` have that label, which is null if it is not known. */
export type RunValues = {
  name: string;
  id: string;
  status: Status;
  code: string | null;
  params: Record<string, string | number | boolean | null>;
  metrics: Record<string, string | number | boolean | null>;
  results: Record<string, string | number | boolean | null>;
};

/** `code_differences` names the parts in which its code is not that of the comparison's first run. */
export type Run = {
  name: string;
  id: string;
  status: Status;
  code: string | null;
  params: Record<string, string | number | boolean | null>;
  metrics: Record<string, string | number | boolean | null>;
  results: Record<string, string | number | boolean | null>;
  reason: string;
  work: string;
  code_differences: Array<string>;
};

/** The `code_note` says whether the runs' code differs. It is empty if that is known to be the same. */
export type Comparison = {
  runs: Array<Run>;
  code_note: string;
  columns: Array<['params' | 'metrics' | 'results', string]>;
  charts: Array<Chart>;
  hints: Array<string>;
};

export type Change = {
  name: string;
  before: string;
  after: string;
};

/** The `lines` are the hunks of a unified diff. */
export type CodeChange = {
  part: string;
  lines: Array<string>;
};

/** This has changed from one job to another. Of the `unrecorded` jobs, only options and the cell are known. */
export type Difference = {
  options: Array<Change>;
  inputs: Array<Change>;
  code: Array<CodeChange>;
  unrecorded: Array<string>;
};

export type LaunchConfig = {
  name: string;
};

/** An editor needs these to attach. `elsewhere` is the command for one on another machine. */
export type Debugging = {
  port: number;
  launch_config: LaunchConfig;
  source_path: string;
  elsewhere: string;
};

export type Pool = {
  resource: string;
  total: number | null;
  allocated: number | null;
  free: number | null;
};

export type Counts = {
  gpus_total: number | null;
  gpus_allocated: number | null;
  gpus_free: number | null;
};

export type Device = {
  index: number;
  model: string;
  memory_used: number | null;
  memory_total: number | null;
  load: number | null;
  users: Array<string>;
};

export type Machine = {
  gpus_total: number | null;
  gpus_allocated: number | null;
  gpus_free: number | null;
  name: string;
  address: string;
  role: string;
  status: string;
  gpu_model: string;
  pools: Array<Pool>;
  devices: Array<Device>;
};

export type Place = {
  gpus_total: number | null;
  gpus_allocated: number | null;
  gpus_free: number | null;
  place: string;
  nodes: Array<Machine>;
  quotas: Array<Pool>;
  own_use: number | null;
  notes: Array<string>;
};

/** These instances wait for a next job. */
export type Warm = {
  name: string;
  backend: string;
  nodes: number;
  gpus: number;
  has: string;
  ends_in_s: number;
};

export type Kept = {
  name: string;
  bytes: number;
  type: string;
  job: string;
  obstacle: string;
  shared_bytes: number;
  shared_with: string;
};

/** The `reason` says why it has ended. */
export type Session = {
  name: string;
  backend: string;
  status: 'Starting' | 'Running' | 'Idle' | 'Saved' | 'Lost';
  reason: string;
  gpus: number;
  idle_s: number;
  kept: Array<Kept>;
};

export type Listing = {
  jobs: Array<Summary>;
  warm: Array<Warm>;
  sessions: Array<Session>;
};

/** A port that starts TensorBoard for a request with this key, even while the kernel is busy. */
export type TensorBoardLink = {
  port: number;
  key: string;
};

/** While a card `is_awaited`, the kernel hears no clicks. If it `is_followed`, its cell shows the log. */
export type CardFacts = {
  job: Job;
  log: LogPage;
  is_awaited: boolean;
  is_followed: boolean;
  tensorboard_link: TensorBoardLink | null;
  is_deleted?: boolean;
  outcome?: string;
};
