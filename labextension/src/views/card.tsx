/** One job, under its cell or in a tab of its own. */

import { useRef, useState } from 'preact/hooks';
import { count, messageOf, reason, span } from '../format';
import { hasEnded, type Job } from '../model';
import { type Action, Bar, Button, Hint, keepFocus, moveFocus, StatusText } from './controls';
import { Events, Instances, Metrics, usageText } from './details';
import { type FileSource, Files, useFetches } from './files';
import { Log, type LogSource } from './log';
import { type Answer, Prompt } from './question';

const PANES = ['Logs', 'Metrics', 'Instances', 'Events', 'Files'] as const;
export type Pane = (typeof PANES)[number];

interface Props {
  job: Job;
  log: LogSource;
  /** Absent while nothing could answer. */
  files?: FileSource;
  /** Absent while nothing could pass an answer on. */
  answer?: Answer;
  actions: Action[];
  /** The one that is open until the user chooses. */
  pane: Pane | null;
  /** A tab always has a pane open. */
  isTab?: boolean;
  remark?: string;
  trouble?: string;
}

export function Card({ job, log, files, answer, actions, pane: suggested, isTab, remark, trouble }: Props) {
  const [chosen, choose] = useState<Pane | null>();
  const [outcome, setOutcome] = useState<unknown>();
  const card = useRef<HTMLElement>(null);
  const onDone = (result: unknown) => {
    setOutcome(result);
    keepFocus(() => card.current);
  };
  const fetches = useFetches();
  const panes = PANES.filter((name) => name !== 'Files' || (files && job.is_remote));
  const pane = chosen === null || (chosen && panes.includes(chosen)) ? chosen : suggested;
  const running = job.instances.filter((instance) => instance.status === 'Running');
  const size = job.nodes > 1 && (hasEnded(job) ? '' : `${running.length}/`) + count(job.nodes, 'instance');
  return (
    <section ref={card} tabIndex={-1} class="jt-card" aria-label={`Job ${job.name}`} data-status={job.status}>
      <header class="jt-row">
        <StatusText status={job.status} />
        <b>{job.name}</b>
        <span class="jt-dim jt-fill">
          {[job.backend, size, job.gpus && count(job.gpus, 'GPU'), span(job.duration_s)].filter(Boolean).join(' · ')}
        </span>
        {actions.map((action) => (
          <Button key={action.label} action={action} onDone={onDone} />
        ))}
      </header>
      {job.reason && (
        <p class="jt-hint jt-reason" role="status">
          {job.progress !== null && <Bar share={job.progress} label="Transfer" />}
          {reason(job.reason)}
        </p>
      )}
      {job.question && answer && <Prompt question={job.question} answer={answer} />}
      {remark && <Hint>{remark}</Hint>}
      {typeof outcome === 'string' && outcome && <Hint>{outcome}</Hint>}
      {outcome instanceof Error && <Hint isTrouble>{messageOf(outcome)}</Hint>}
      {fetches.notices.map(({ text, isTrouble }, i) => (
        <Hint key={i} isTrouble={isTrouble}>
          {text}
        </Hint>
      ))}
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      <div class="jt-row jt-tabs">
        <div
          role="tablist"
          class="jt-fill"
          onKeyDown={(event) => moveFocus(event, 'button', ['ArrowLeft', 'ArrowRight'])?.click()}
        >
          {panes.map((name) => (
            <button
              key={name}
              type="button"
              role="tab"
              aria-selected={name === pane}
              onClick={(event) => choose(name === pane && !isTab && event.isTrusted ? null : name)}
            >
              {name}
            </button>
          ))}
        </div>
        <span class="jt-dim jt-usage">{usageText(running.map((instance) => instance.usage))}</span>
      </div>
      {pane && (
        <div
          class="jt-pane"
          role="tabpanel"
          aria-label={pane}
          onFocusIn={() => choose(pane)}
          onWheel={() => choose(pane)}
        >
          {pane === 'Logs' && <Log job={job} source={log} />}
          {pane === 'Metrics' && <Metrics job={job} />}
          {pane === 'Instances' && <Instances job={job} />}
          {pane === 'Events' && <Events job={job} />}
          {pane === 'Files' && files && (
            <Files source={files} fetches={fetches} changes={[job.status, remark, outcome]} />
          )}
        </div>
      )}
    </section>
  );
}
