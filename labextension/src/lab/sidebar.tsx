/** The sidebar: all jobs, and free GPUs. */

import { PanelWithToolbar, refreshIcon, SidePanel, ToolbarButton, tableRowsIcon } from '@jupyterlab/ui-components';
import { useCallback, useRef, useState } from 'preact/hooks';
import { count, reason, span } from '../format';
import { hasEnded, type JobRef, refOf, type Summary } from '../model';
import { filtered } from '../table/filter';
import { rowOf } from '../table/rows';
import { AT_FIRST } from '../table/state';
import { actionsFor, type Handlers } from '../views/actions';
import { Button, Hint, Icon, keepFocus, moveFocus } from '../views/controls';
import { Gpus } from '../views/gpus';
import { usePolling } from '../views/polling';
import type { Api } from './api';
import { Command } from './commands';
import { curvesIcon, trainerIcon } from './icons';
import { Mount } from './mount';
import type { Roster } from './roster';
import { type SessionActions, Sessions } from './sessions';
import { WarmInstances } from './warm';

const PAGE = 50;
type HandlersOf = (job: JobRef) => Handlers;

export class Sidebar extends SidePanel {
  private readonly jobs = new Mount(() => (
    <>
      <Sessions sessions={this.roster.sessions} actions={this.sessionActions} />
      <WarmInstances warm={this.roster.warm} end={() => this.api.endWarm().then(() => this.roster.refresh())} />
      <Jobs roster={this.roster} handlersOf={this.handlersOf} />
    </>
  ));

  constructor(
    private readonly api: Api,
    private readonly roster: Roster,
    private readonly handlersOf: HandlersOf,
    private readonly sessionActions: SessionActions,
    run: (command: string) => void,
  ) {
    super();
    this.id = 'jupyter-trainer-sidebar';
    this.title.icon = trainerIcon;
    this.title.caption = 'Training Jobs';
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', this.title.caption);
    const refresh = new ToolbarButton({
      icon: refreshIcon,
      tooltip: 'Refresh the jobs',
      onClick: () => this.refresh(),
    });
    const { toolbar } = this.addSection('Jobs', this.jobs);
    toolbar.addItem(
      'table',
      new ToolbarButton({
        icon: tableRowsIcon,
        tooltip: 'Show the table of runs',
        onClick: () => run(Command.showRuns),
      }),
    );
    toolbar.addItem(
      'compare',
      new ToolbarButton({ icon: curvesIcon, tooltip: 'Compare jobs', onClick: () => run(Command.sideBySide) }),
    );
    toolbar.addItem('refresh', refresh);
    this.addSection('GPUs', new Mount(() => <Places api={api} />));
    roster.changed.connect(() => this.jobs.update());
  }

  protected onAfterShow(): void {
    void this.refresh();
  }

  protected onActivateRequest(): void {
    // Once the list is drawn, and the palette has given the focus back to where it was.
    window.setTimeout(() => (this.node.querySelector<HTMLElement>('.jt-job-name') ?? this.jobs.node).focus(), 50);
  }

  private async refresh(): Promise<void> {
    await this.roster.refresh();
    // The list shows whatever trouble the server has.
    await this.api.discover().catch(() => undefined);
  }

  private addSection(label: string, content: Mount): PanelWithToolbar {
    const section = new PanelWithToolbar();
    section.title.label = label;
    section.addClass('jt-section');
    section.addWidget(content);
    this.addWidget(section);
    return section;
  }
}

function Jobs({ roster: { jobs, trouble }, handlersOf }: { roster: Roster; handlersOf: HandlersOf }) {
  const [filter, setFilter] = useState('');
  const [limit, setLimit] = useState(PAGE);
  const rows = (jobs ?? []).map((job) => rowOf(job));
  const matching = filtered(rows, filter, AT_FIRST.dates)
    .map((row) => row.job)
    .sort((a, b) => Number(hasEnded(a)) - Number(hasEnded(b)));
  return (
    <div class="jt-jobs">
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      {jobs?.length === 0 && (
        <Hint>
          No jobs yet. Run <code>%load_ext jupyter_trainer</code> in a notebook, then put <code>%%train</code> on a
          cell.
        </Hint>
      )}
      {((jobs?.length ?? 0) > 5 || filter) && (
        <input
          type="search"
          aria-label="Filter the jobs"
          placeholder="Filter"
          value={filter}
          onInput={(event) => setFilter(event.currentTarget.value)}
        />
      )}
      {filter && !matching.length && <Hint>No job's name, status, backend or notebook matches.</Hint>}
      <ul aria-label="Jobs" onKeyDown={(event) => moveFocus(event, '.jt-job-name', ['ArrowUp', 'ArrowDown'])}>
        {matching.slice(0, limit).map((job) => (
          <Row key={job.id} job={job} handlers={handlersOf(refOf(job))} />
        ))}
      </ul>
      {matching.length > limit && (
        <button type="button" class="jt-button" onClick={() => setLimit(limit + PAGE)}>
          Show more of {count(matching.length, 'job')}
        </button>
      )}
    </div>
  );
}

function Row({ job, handlers: { open, ...handlers } }: { job: Summary; handlers: Handlers }) {
  const name = useRef<HTMLButtonElement>(null);
  // Stop takes its own button away, and Delete the whole row.
  const list = name.current?.closest<HTMLElement>('.jt-root');
  const onDone = () => keepFocus(() => name.current ?? list?.querySelector<HTMLElement>('.jt-job-name') ?? list);
  const age = span((Date.now() - Date.parse(job.created)) / 1000).split(' ')[0];
  const facts = [job.status, job.backend, job.gpus && count(job.gpus, 'GPU'), job.notebook].filter(Boolean).join(' · ');
  return (
    <li class="jt-job" data-status={job.status}>
      <button
        type="button"
        ref={name}
        class="jt-job-name"
        title={`${job.name}: ${facts}\n${reason(job.reason)}`}
        onClick={open}
      >
        <span class="jt-row">
          <Icon name={job.status} />
          <span class="jt-fill">{job.name}</span>
          <span class="jt-dim jt-age">{age} ago</span>
        </span>
        <span class="jt-dim">{facts}</span>
        {job.reason && job.status !== 'Stopped' && <span class="jt-dim">{reason(job.reason)}</span>}
      </button>
      <span class="jt-job-actions">
        {actionsFor(job, handlers).map((action) => (
          <Button key={action.label} action={action} isIconOnly onDone={onDone} />
        ))}
      </span>
    </li>
  );
}

function Places({ api }: { api: Api }) {
  const box = useRef<HTMLDivElement>(null);
  const { value: places, trouble } = usePolling(
    useCallback(() => api.gpus(), [api]),
    () => 5000,
    box,
  );
  return (
    <div ref={box}>
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      {!places && !trouble && <Hint>Counting…</Hint>}
      {places?.map((place) => (
        <Gpus key={place.place} place={place} isNarrow />
      ))}
    </div>
  );
}
