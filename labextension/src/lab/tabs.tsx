/** Tabs in the main area: a job's logs and details, the table of runs, comparisons, and pages such as TensorBoard. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { MainAreaWidget, WidgetTracker } from '@jupyterlab/apputils';
import { IFrame } from '@jupyterlab/ui-components';
import { Debouncer } from '@lumino/polling';
import type { Widget } from '@lumino/widgets';
import { count } from '../format';
import type { JobRef } from '../model';
import type { RunsPanel } from '../table/panel';
import type { Handlers } from '../views/actions';
import type { RunsActions } from '../views/comparison';
import type { Api } from './api';
import { trainerIcon } from './icons';
import { Mount } from './mount';
import { ServedCard, ServedRuns } from './served';

const [FOLLOW_MS, TYPING_MS] = [4000, 200];

/** TensorBoard's page reloads its data at most every 30 s, and only if told to. Through the proxy, we may press its button. */
function reloadData(frame: IFrame): boolean {
  const page = frame.node.querySelector('iframe')?.contentDocument;
  const button = page?.querySelector<HTMLElement>('app-header-reload button');
  button?.click();
  return !!button;
}

export class Tabs {
  /** The tabs that come back after a reload, by their kind. */
  readonly trackers = {
    jobs: new WidgetTracker<Widget>({ namespace: 'jupyter-trainer' }),
    comparisons: new WidgetTracker<Widget>({ namespace: 'jupyter-trainer-comparison' }),
    table: new WidgetTracker<Widget>({ namespace: 'jupyter-trainer-table' }),
  };
  /** For each of them, the arguments with which its command opens it again. */
  readonly args = new WeakMap<Widget, object>();
  private readonly open = new Map<string, MainAreaWidget>();

  constructor(
    private readonly shell: JupyterFrontEnd.IShell,
    private readonly api: Api,
  ) {}

  async showJob(job: JobRef, handlers: Handlers): Promise<void> {
    const tab = this.show(
      `job-${job.id}`,
      job.name,
      () => new Mount(() => <ServedCard api={this.api} job={job} handlers={handlers} isTab />),
    );
    await this.remember(this.trackers.jobs, tab, job);
  }

  async showTable(create: () => RunsPanel): Promise<void> {
    const tab = this.show('table', 'Runs', create);
    if (this.trackers.table.has(tab)) return;
    const panel = tab.content as RunsPanel;
    const remember = () => this.remember(this.trackers.table, tab, { state: panel.state });
    const saving = new Debouncer(() => (tab.isDisposed ? undefined : remember()), TYPING_MS);
    panel.stateChanged.connect(() => saving.invoke());
    await remember();
  }

  async showRuns(jobs: JobRef[], actions: RunsActions): Promise<void> {
    const runs = () => <ServedRuns api={this.api} title="Comparison" jobs={jobs} actions={actions} isTab />;
    const label = `${count(jobs.length, 'job')} compared`;
    const tab = this.show(`runs-${jobs.map((job) => job.id).join('')}`, label, () => new Mount(runs));
    await this.remember(this.trackers.comparisons, tab, { jobs });
  }

  async showPort(port: number, title: string): Promise<void> {
    const url = await this.api.urlOf(port);
    const known = (this.open.get(`port-${port}`) as MainAreaWidget<IFrame> | undefined)?.content;
    if (known && !known.isDisposed && !reloadData(known))
      known.node.querySelector('iframe')?.setAttribute('src', known.url);
    this.show(`port-${port}`, title, () => {
      const frame = new IFrame({
        sandbox: ['allow-scripts', 'allow-same-origin', 'allow-forms', 'allow-downloads', 'allow-popups'],
        referrerPolicy: 'same-origin',
      });
      // TensorBoard takes its theme from this.
      frame.url = document.body.dataset.jpThemeLight === 'false' ? `${url}?darkMode=true` : url;
      frame.node.querySelector('iframe')?.setAttribute('title', title);
      const timer = window.setInterval(() => frame.isVisible && !document.hidden && reloadData(frame), FOLLOW_MS);
      frame.disposed.connect(() => window.clearInterval(timer));
      return frame;
    });
  }

  private remember(tracker: WidgetTracker<Widget>, tab: Widget, args: object): Promise<void> {
    this.args.set(tab, args);
    return tracker.has(tab) ? tracker.save(tab) : tracker.add(tab);
  }

  private show(key: string, label: string, content: () => Widget): MainAreaWidget {
    let tab = this.open.get(key);
    if (!tab || tab.isDisposed) {
      tab = new MainAreaWidget({ content: content() });
      tab.id = `jupyter-trainer-${key}`;
      Object.assign(tab.title, { label, caption: label, icon: trainerIcon });
      this.open.set(key, tab);
      this.shell.add(tab, 'main');
      // Notebook 7 takes nothing into its main area but the notebook.
      if (!tab.parent) {
        tab.node.style.minWidth = '50vw';
        this.shell.add(tab, 'right');
      }
    }
    this.shell.activateById(tab.id);
    return tab;
  }
}
