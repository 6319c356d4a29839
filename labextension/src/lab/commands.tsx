/** The commands. One that acts on a job takes its `name` and `id`, and asks for the job if it has none. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, InputDialog, showDialog, showErrorMessage } from '@jupyterlab/apputils';
import { count, messageOf } from '../format';
import { hasEnded, type JobRef, refOf, type Summary } from '../model';
import { RunsPanel } from '../table/panel';
import type { TableState } from '../table/state';
import type { Handlers } from '../views/actions';
import { Attach } from '../views/attach';
import type { RunsActions } from '../views/comparison';
import type { Api } from './api';
import { trainerIcon } from './icons';
import type { Kernels } from './kernels';
import { Mount } from './mount';
import type { Roster } from './roster';
import type { Tabs } from './tabs';

export const Command = {
  showJobs: 'jupyter-trainer:show-jobs',
  showRuns: 'jupyter-trainer:show-runs',
  openJob: 'jupyter-trainer:open-job',
  stop: 'jupyter-trainer:stop',
  delete: 'jupyter-trainer:delete',
  tensorBoard: 'jupyter-trainer:tensorboard',
  debug: 'jupyter-trainer:debug',
  continue: 'jupyter-trainer:continue',
  sideBySide: 'jupyter-trainer:side-by-side',
  compare: 'jupyter-trainer:compare',
  openPort: 'jupyter-trainer:open-port',
} as const;

const [USUALLY_COMPARED, MOST_NAMED] = [10, 12];

export class Commands {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly api: Api,
    private readonly roster: Roster,
    private readonly tabs: Tabs,
    private readonly kernels: Kernels,
  ) {
    app.commands.addCommand(Command.showRuns, {
      label: ({ isLauncher }) => (isLauncher ? 'Training Runs' : 'Show Table of Runs'),
      caption: 'Sort, filter and compare all training runs',
      icon: ({ isPalette }) => (isPalette ? undefined : trainerIcon),
      execute: ({ state = {} }) => this.showTable(state as Partial<TableState>),
    });
    this.addForJob(Command.openJob, 'Open Job', (job) => this.openJob(job));
    this.addForJob(
      Command.stop,
      'Stop Job',
      (job) => this.stop(job),
      (job) => !hasEnded(job),
    );
    this.addForJob(Command.delete, 'Delete Job', (job) => this.delete(job));
    this.addForJob(Command.tensorBoard, 'Open TensorBoard', (job) => this.openTensorBoard([job.name]));
    this.addForJob(
      Command.debug,
      'Debug Job',
      (job) => this.debug(job),
      (job) => job.status === 'Running',
    );
    this.addForJob(
      Command.continue,
      'Continue Job',
      (job) => this.resume(job),
      (job) => job.status === 'Running',
    );
    this.add(Command.sideBySide, 'Compare Jobs…', async (args) => {
      const jobs = (args.jobs as JobRef[] | undefined) ?? (await this.choose(USUALLY_COMPARED)).map(refOf).reverse();
      if (jobs.length) await this.compare(jobs);
    });
    this.add(Command.compare, 'Compare Jobs in TensorBoard…', async () => {
      const jobs = await this.choose(2);
      if (jobs.length) await this.openTensorBoard(jobs.map((job) => job.name));
    });
    this.add(Command.openPort, 'Open Port', ({ port, title }) => tabs.showPort(Number(port), String(title)));
  }

  /** For buttons, whose trouble is shown in a dialog. */
  handlersOf = (job: JobRef): Handlers => {
    const run = (command: string) => () => this.app.commands.execute(command, job);
    return {
      open: run(Command.openJob),
      continue: run(Command.continue),
      debug: run(Command.debug),
      stop: run(Command.stop),
      delete: run(Command.delete),
      tensorboard: run(Command.tensorBoard),
    };
  };

  /** A card has room for what Pull has to say. */
  cardHandlersOf = (job: JobRef): Handlers => ({ ...this.handlersOf(job), pull: () => this.kernels.pull(job) });

  readonly runsActions: RunsActions = {
    pull: (job) => this.kernels.pull(job),
    open: (job) => this.openJob(job),
    openTensorBoard: (names) => this.openTensorBoard(names),
  };

  openJob(job: JobRef): Promise<void> {
    return this.tabs.showJob(job, { ...this.cardHandlersOf(job), open: undefined });
  }

  compare(jobs: JobRef[]): Promise<void> {
    return this.tabs.showRuns(jobs, this.runsActions);
  }

  async resume(job: JobRef): Promise<void> {
    await this.api.resume(job);
    await this.roster.refresh();
  }

  async stop(job: JobRef): Promise<void> {
    await this.api.stop(job);
    await this.roster.refresh();
  }

  async openTensorBoard(names: string[]): Promise<void> {
    // What tells tabs apart goes first, as a narrow one shows no more.
    const title =
      names.length > 1 ? `${names.length} jobs in TensorBoard: ${names.join(', ')}` : `${names} in TensorBoard`;
    await this.tabs.showPort(await this.api.tensorBoard(names), title);
  }

  async debug(job: JobRef): Promise<void> {
    const debugging = await this.api.debug(job);
    const body = new Mount(() => <Attach debugging={debugging} addToVsCode={() => this.api.addToVsCode(job)} />);
    await showDialog({ title: `Debug job ${job.name}`, body, buttons: [Dialog.okButton({ label: 'Close' })] });
  }

  private showTable(state: Partial<TableState>): Promise<void> {
    const actions = {
      open: (job: Summary) => this.openJob(refOf(job)),
      pull: (job: Summary) => this.pullWithCare(job),
      rerun: (job: Summary) => this.rerun(job),
      delete: (...jobs: Summary[]) => this.delete(...jobs),
      openTensorBoard: (names: string[]) => this.openTensorBoard(names),
    };
    return this.tabs.showTable(() => new RunsPanel(this.api, this.roster, actions, state));
  }

  /** The table has the jobs of all notebooks, and a pull replaces variables. */
  private async pullWithCare(job: Summary): Promise<string> {
    const { notebook } = this.kernels;
    if (notebook && job.notebook && job.notebook !== notebook) {
      const { button } = await showDialog({
        title: `Pull ${job.name} into ${notebook}?`,
        body: `It was started from ${job.notebook}. To pull it there, bring that notebook to the front first.`,
        buttons: [Dialog.cancelButton(), Dialog.okButton({ label: 'Pull' })],
      });
      if (!button.accept) return '';
    }
    return this.kernels.pull(job);
  }

  private async rerun(job: JobRef): Promise<string> {
    const { name } = await this.api.rerun(job);
    await this.roster.refresh();
    return `Job ${job.name} runs again as ${name}.`;
  }

  private async delete(...jobs: JobRef[]): Promise<void> {
    const names = jobs.slice(0, MOST_NAMED).map((job) => job.name);
    const more = jobs.length > MOST_NAMED ? ` and ${jobs.length - MOST_NAMED} more` : '';
    const { button } = await showDialog({
      title: jobs.length > 1 ? `Delete ${count(jobs.length, 'job')}?` : `Delete job ${names}?`,
      body:
        jobs.length > 1
          ? `They are ${names.join(', ')}${more}. Those that run are ended. ` +
            'Their logs, and any results that you have not pulled, are removed for good.'
          : 'It is ended if it runs. Its log, and any results that you have not pulled, are removed for good.',
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Delete' })],
      defaultButton: 0,
    });
    if (!button.accept) return;
    try {
      for (const job of jobs) await this.api.delete(job);
    } finally {
      await this.roster.refresh();
    }
  }

  /** Asks for several jobs, and suggests that many of the latest. */
  private async choose(suggested: number): Promise<Summary[]> {
    const jobs = await this.candidates();
    const items = jobs.map((job) => job.name);
    const label = 'Hold Ctrl, ⌘ or Shift to choose several.';
    const { value } = await InputDialog.getMultipleItems({
      title: 'Compare Jobs',
      label,
      items,
      defaults: items.slice(0, suggested),
    });
    return jobs.filter((job) => value?.includes(job.name));
  }

  private async candidates(fits: (job: Summary) => boolean = () => true): Promise<Summary[]> {
    const { jobs } = await this.api.jobs();
    if (jobs.some(fits)) return jobs.filter(fits);
    throw new Error(
      `${jobs.length ? 'No job is running' : 'There are no jobs yet'}. Put %%train on a cell to start one.`,
    );
  }

  private addForJob(
    id: string,
    title: string,
    act: (job: JobRef) => Promise<void>,
    fits?: (job: Summary) => boolean,
  ): void {
    this.add(id, `${title}…`, async (args) => {
      if (args.name && args.id) return act({ name: String(args.name), id: String(args.id) });
      const jobs = await this.candidates(fits);
      const { value } = await InputDialog.getItem({ title, label: 'Job', items: jobs.map((job) => job.name) });
      const job = jobs.find(({ name }) => name === value);
      return job && act(refOf(job));
    });
  }

  private add(id: string, label: string, act: (args: Record<string, unknown>) => Promise<void>): void {
    const execute = (args: Record<string, unknown>) =>
      act(args).catch((error: unknown) => showErrorMessage(label.replace('…', ''), messageOf(error)));
    this.app.commands.addCommand(id, { label, execute });
  }
}
