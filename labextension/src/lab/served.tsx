/** A job's card and a comparison that need only the server. */

import { useCallback, useMemo, useRef } from 'preact/hooks';
import { allEnded, hasEnded, type JobRef } from '../model';
import { actionsFor, type Handlers } from '../views/actions';
import { Card } from '../views/card';
import { Runs, type RunsActions } from '../views/comparison';
import { Hint } from '../views/controls';
import type { FileSource } from '../views/files';
import type { LogSource } from '../views/log';
import { usePolling } from '../views/polling';
import type { Api } from './api';

interface Props {
  api: Api;
  job: JobRef;
  handlers: Handlers;
  isTab?: boolean;
  /** Whether its cell was left, or saved, while it waited for the job. */
  isCellUnfinished?: boolean;
}

export function ServedCard({ api, job: ref, handlers, isTab, isCellUnfinished }: Props) {
  const box = useRef<HTMLDivElement>(null);
  const ask = useCallback(() => api.job(ref), [api, ref]);
  const log = useMemo<LogSource>(() => ({ isWhole: true, read: (query) => api.log(ref, query) }), [api, ref]);
  const files = useMemo<FileSource>(
    () => ({ list: (search) => api.files(ref, search), fetch: (path) => api.fetchFile(ref, path) }),
    [api, ref],
  );
  const { value: job, trouble } = usePolling(ask, (answer) => answer && (hasEnded(answer) ? 3000 : 1000), box);
  const pane =
    isTab || isCellUnfinished ? 'Logs' : job?.charts.length ? 'Metrics' : job && hasEnded(job) ? null : 'Logs';
  return (
    <div ref={box} class={isTab ? 'jt-tab' : undefined}>
      {job && (
        <Card
          job={job}
          log={log}
          files={files}
          actions={actionsFor(job, handlers)}
          pane={pane}
          isTab={isTab}
          answer={(ticket, text) => api.answer(ref, ticket, text)}
          remark={isCellUnfinished ? "The cell's own output stops short. The whole of it is under Logs." : undefined}
          trouble={trouble}
        />
      )}
      {job === null && <Hint>Job {ref.name} has been deleted.</Hint>}
      {!job && trouble && <Hint isTrouble>{trouble}</Hint>}
    </div>
  );
}

interface RunsProps {
  api: Api;
  title: string;
  jobs: JobRef[];
  actions: RunsActions;
  isTab?: boolean;
}

export function ServedRuns({ api, title, jobs, actions, isTab }: RunsProps) {
  const box = useRef<HTMLDivElement>(null);
  const ask = useCallback(() => api.comparison(jobs), [api, jobs]);
  const { value, trouble } = usePolling(ask, (answer) => (allEnded(answer) ? 5000 : 1000), box);
  return (
    <div ref={box} class={isTab ? 'jt-tab' : undefined}>
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      {value && <Runs title={title} comparison={value} {...actions} />}
    </div>
  );
}
