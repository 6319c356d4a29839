/** The table of runs as a tab's content: the rows, and below them, past a bar that can be dragged, the ticked runs. */

import { Signal } from '@lumino/signaling';
import { SplitPanel } from '@lumino/widgets';
import type { Api } from '../lab/api';
import { Mount } from '../lab/mount';
import type { Roster } from '../lab/roster';
import type { Summary } from '../model';
import type { RowActions } from './grid';
import { Rows } from './rows';
import { AT_FIRST, type TableState } from './state';
import { RunsTable } from './table';
import { Ticked, type TickedActions } from './ticked';

export class RunsPanel extends SplitPanel {
  state: TableState;
  readonly stateChanged = new Signal<this, void>(this);
  private readonly rows = new Rows((jobs) => this.api.values(jobs));
  private tickedJobs: Summary[] = [];
  private pointed?: string;
  private isSplit = false;

  private readonly table = new Mount(() => (
    <RunsTable
      all={this.rows.all}
      unread={this.rows.unread}
      trouble={this.roster.trouble || this.rows.trouble}
      state={{ ...this.state, ticked: this.tickedJobs.map((job) => job.id) }}
      actions={this.actions}
      onChange={(changes) => this.change(changes)}
      onPoint={(name) => {
        this.pointed = name;
        this.ticked.update();
      }}
    />
  ));

  private readonly ticked = new Mount(() => (
    <Ticked
      api={this.api}
      jobs={this.tickedJobs}
      pointed={this.pointed}
      actions={this.actions}
      onClear={() => this.change({ ticked: [] })}
    />
  ));

  constructor(
    private readonly api: Api,
    private readonly roster: Roster,
    private readonly actions: RowActions & TickedActions,
    state: Partial<TableState>,
  ) {
    super({ orientation: 'vertical', spacing: 1 });
    this.state = { ...AT_FIRST, ...state };
    this.addClass('jt-runs-panel');
    for (const part of [this.table, this.ticked]) {
      SplitPanel.setStretch(part, 1);
      this.addWidget(part);
    }
    this.ticked.hide();
    this.node.tabIndex = -1;
    // JupyterLab gives the focus to this node when the tab is chosen.
    this.node.addEventListener('focus', () => this.focusTable());
    this.rows.changed.connect(this.redraw, this);
    roster.changed.connect(this.follow, this);
  }

  protected onAfterAttach(): void {
    this.follow();
  }

  protected onAfterShow(): void {
    this.follow();
    void this.roster.refresh();
  }

  private focusTable(): void {
    // Once it is drawn.
    requestAnimationFrame(() =>
      this.table.node.querySelector<HTMLElement>('.jt-grid > table')?.focus({ preventScroll: true }),
    );
  }

  private follow(): void {
    if (this.isVisible && this.roster.jobs) void this.rows.update(this.roster.jobs);
    this.redraw();
  }

  private change(changes: Partial<TableState>): void {
    this.state = { ...this.state, ...changes };
    this.pointed = undefined;
    this.redraw();
    this.stateChanged.emit();
  }

  private redraw(): void {
    const jobs = new Map(this.rows.all?.map(({ job }) => [job.id, job]));
    this.tickedJobs = this.state.ticked.flatMap((id) => jobs.get(id) ?? []);
    if (!this.tickedJobs.length && this.ticked.node.contains(document.activeElement)) this.focusTable();
    this.ticked.setHidden(!this.tickedJobs.length);
    // Until it has been shown once, Lumino would give it the least room.
    if (this.tickedJobs.length && !this.isSplit) this.setRelativeSizes([1, 1]);
    this.isSplit ||= this.tickedJobs.length > 0;
    this.table.update();
    this.ticked.update();
  }
}
