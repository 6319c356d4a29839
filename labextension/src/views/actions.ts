/** The buttons of a job, wherever it is shown. */

import { hasEnded, type Summary } from '../model';
import type { Action } from './controls';

export const BUTTONS = {
  continue: { label: 'Continue', icon: 'play', hint: 'Let the job go on without a debugger' },
  pull: { label: 'Pull', icon: 'pull', hint: "Bring the job's results into the notebook" },
  rerun: { label: 'Run again', icon: 'rerun', hint: 'Run the stored cell and inputs again, as a new job' },
  tensorboard: { label: 'TensorBoard', icon: 'chart', hint: 'Open TensorBoard' },
  debug: { label: 'Debug', icon: 'debug', hint: 'Attach a debugger' },
  stop: { label: 'Stop', icon: 'stop', hint: 'Stop the job, and keep its log and its variables so far' },
  delete: { label: 'Delete', icon: 'delete', hint: 'Delete the job with its log and results' },
  open: { label: 'Open', icon: 'open', hint: 'Open in a tab' },
} as const;

export type Handlers = Partial<Record<keyof typeof BUTTONS, Action['run']>>;

/** Those of `handlers` that fit the job's state. */
export function actionsFor(job: Summary, handlers: Handlers): Action[] {
  const unfit = [
    hasEnded(job) ? 'stop' : 'pull',
    !job.is_held && 'continue',
    (job.status !== 'Running' || job.work === 'command') && 'debug',
  ];
  return Object.entries(BUTTONS).flatMap(([name, button]) => {
    const run = handlers[name as keyof Handlers];
    return run && !unfit.includes(name) ? [{ ...button, run }] : [];
  });
}
