/** The JupyterLab extension. */

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import { ILauncher } from '@jupyterlab/launcher';
import type { Bridge } from '../bridge';
import { span } from '../format';
import { refOf, type Summary } from '../model';
import { Api } from './api';
import { Command, Commands } from './commands';
import { Kernels } from './kernels';
import { reviveWidgets } from './revival';
import { Roster } from './roster';
import { SessionActions } from './sessions';
import { Sidebar } from './sidebar';
import { Tabs } from './tabs';

/** Whoever ran a shorter job is still looking at its cell, so its end goes to the notification centre alone. */
const TOAST_AFTER_S = 5;

function announce(job: Summary, open: () => void): void {
  const kind = job.status === 'Complete' ? 'success' : job.status === 'Failed' ? 'error' : 'info';
  const ending = job.status === 'Complete' ? 'is complete' : job.status === 'Failed' ? 'failed' : 'was stopped';
  Notification.emit(`Job ${job.name} ${ending} after ${span(job.duration_s)}.`, kind, {
    autoClose: job.duration_s < TOAST_AFTER_S ? 0 : 8000,
    actions: [{ label: 'Open', callback: open }],
  });
}

function announceSweep(trials: Summary[], open: () => void): void {
  const amounts = (['Complete', 'Failed', 'Stopped'] as const)
    .map((status) => [trials.filter((job) => job.status === status).length, status.toLowerCase()])
    .filter(([amount]) => amount);
  const kind = trials.some((job) => job.status === 'Failed') ? 'warning' : 'info';
  const lasted_s = Date.now() / 1000 - Math.min(...trials.map((job) => job.created_s));
  Notification.emit(`Sweep ${trials[0]?.sweep} has ended: ${amounts.map((each) => each.join(' ')).join(', ')}.`, kind, {
    autoClose: lasted_s < TOAST_AFTER_S ? 0 : 8000,
    actions: [{ label: 'Compare', callback: open }],
  });
}

function activate(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  launcher: ILauncher | null,
): void {
  const api = new Api(app.serviceManager.serverSettings);
  const [roster, tabs] = [new Roster(api), new Tabs(app.shell, api)];
  const kernels = new Kernels(app.shell);
  const commands = new Commands(app, api, roster, tabs, kernels);
  const run = (command: string) => app.commands.execute(command);
  const sidebar = new Sidebar(api, roster, commands.handlersOf, new SessionActions(kernels, api, roster), run);
  app.shell.add(sidebar, 'left', { rank: 250 });
  app.commands.addCommand(Command.showJobs, {
    label: 'Show Jobs and GPUs',
    execute: () => app.shell.activateById(sidebar.id),
  });
  for (const command of Object.values(Command).filter((id) => id !== Command.openPort)) {
    palette?.addItem({ command, args: { isPalette: true }, category: 'Training Jobs' });
  }
  launcher?.add({ command: Command.showRuns, args: { isLauncher: true }, category: 'Other', rank: 10 });
  restorer?.add(sidebar, sidebar.id);
  for (const [tracker, command] of [
    [tabs.trackers.jobs, Command.openJob],
    [tabs.trackers.comparisons, Command.sideBySide],
    [tabs.trackers.table, Command.showRuns],
  ] as const) {
    void restorer?.restore(tracker, { command, args: (tab) => ({ ...tabs.args.get(tab) }), name: (tab) => tab.id });
  }
  roster.ended.connect((_, job) => announce(job, () => commands.openJob(refOf(job))));
  roster.sweepEnded.connect((_, trials) => announceSweep(trials, () => commands.compare(trials.map(refOf))));
  reviveWidgets(api, commands);
  globalThis.jupyterTrainer = {
    job: (job) => api.job(job),
    log: (job, query) => api.log(job, query),
    files: (job, search) => api.files(job, search),
    fetchFile: (job, path) => api.fetchFile(job, path),
    stop: (job) => commands.stop(job),
    resume: (job) => commands.resume(job),
    answer: (job, ticket, text) => api.answer(job, ticket, text),
    pull: (job) => kernels.pull(job),
    comparison: (jobs) => api.comparison(jobs),
    debug: (job) => commands.debug(job),
    openJob: (job) => commands.openJob(job),
    openTensorBoard: (names) => commands.openTensorBoard(names),
  } satisfies Bridge;
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-trainer:plugin',
  description: 'Jobs, their logs and free GPUs, beside the notebook.',
  autoStart: true,
  optional: [ICommandPalette, ILayoutRestorer, ILauncher],
  activate,
};

export default plugin;
