/** The card under a cell. It goes through Jupyter's server where that knows the job, and else through the kernel. */

import type { AnyModel } from '@anywidget/types';
import { useCallback, useMemo, useRef, useState } from 'preact/hooks';
import type { Bridge } from '../bridge';
import {
  type CardFacts,
  type Debugging,
  type Fetched,
  type FilePage,
  hasEnded,
  type Job,
  type JobRef,
  refOf,
} from '../model';
import { actionsFor, type Handlers } from '../views/actions';
import { plain } from '../views/ansi';
import { Attach } from '../views/attach';
import { Card, type Pane } from '../views/card';
import { Hint } from '../views/controls';
import type { FileSource } from '../views/files';
import type { LogSource } from '../views/log';
import { usePolling } from '../views/polling';
import { ask, useFacts } from './kernel';
import { type Board, BoardView, openBoard } from './tensorboard';

export function CardWidget({ model }: { model: AnyModel }) {
  const facts = useFacts<CardFacts>(model);
  const [box, wasServed] = [useRef<HTMLDivElement>(null), useRef(false)];
  const [debugging, setDebugging] = useState<Debugging>();
  const [board, setBoard] = useState<Board>();
  const { name, id } = facts.job;
  const askServer = useCallback(async () => (await globalThis.jupyterTrainer?.job({ name, id })) ?? null, [name, id]);
  const { value: served, trouble } = usePolling(askServer, (job) => job && (hasEnded(job) ? 10_000 : 1000), box);
  wasServed.current ||= !!served;
  const lab = served ? globalThis.jupyterTrainer : undefined;
  const job = served && (hasEnded(served) || !hasEnded(facts.job)) ? served : facts.job;
  const log = useMemo<LogSource>(
    () => (lab ? { isWhole: true, read: (query) => lab.log({ name, id }, query) } : pushedLog(model)),
    [lab, name, id, model],
  );
  const servedFiles = useMemo(() => lab && filesThroughServer(lab, { name, id }), [lab, name, id]);
  const kernelFiles = useMemo(() => filesThroughKernel(model), [model]);
  const isAskingServer = served === undefined && !trouble;
  const handlers = lab
    ? throughServer(lab, facts)
    : isAskingServer
      ? {}
      : throughKernel(model, facts, setBoard, setDebugging);
  const addToVsCode = async () => (await ask<{ path: string }>(model, 'vscode')).value.path;
  if (!facts.is_followed) handlers.pull ??= async () => (await ask(model, 'pull')).said.join('\n');
  return (
    <div ref={box}>
      {facts.is_deleted || (wasServed.current && !served) ? (
        <Hint>Job {name} has been deleted.</Hint>
      ) : (
        <Card
          job={job}
          log={log}
          files={servedFiles ?? (facts.is_awaited ? undefined : kernelFiles)}
          answer={lab?.answer?.bind(lab, { name, id })}
          actions={actionsFor(job, handlers)}
          pane={firstPane(job, facts.is_followed)}
          remark={facts.outcome}
          trouble={served ? trouble : undefined}
        />
      )}
      {debugging && !hasEnded(job) && <Attach debugging={debugging} addToVsCode={addToVsCode} />}
      {board && <BoardView {...board} />}
    </div>
  );
}

/** A cell that follows its job shows the log itself, but for what pip says. */
function firstPane(job: Job, isFollowed: boolean): Pane | null {
  if (job.charts.length) return 'Metrics';
  return !isFollowed || job.reason === 'Installing packages' ? 'Logs' : null;
}

function throughServer(lab: Bridge, { job, is_awaited }: CardFacts): Handlers {
  const { resume, pull } = lab;
  return {
    continue: resume && (() => resume(refOf(job))),
    pull: pull && !is_awaited ? () => pull(refOf(job)) : undefined,
    stop: () => lab.stop(refOf(job)),
    tensorboard: () => lab.openTensorBoard([job.name]),
    debug: () => lab.debug(refOf(job)),
    open: () => lab.openJob(refOf(job)),
  };
}

/** While its cell waits for the job, the kernel hears no click, and a card offers only what needs none. */
function throughKernel(
  model: AnyModel,
  { job, is_awaited, tensorboard_link: link }: CardFacts,
  showBoard: (board: Board) => void,
  showDebugging: (debugging: Debugging) => void,
): Handlers {
  const tensorboard = async () => {
    const port = link?.port ?? (await ask<{ port: number }>(model, 'tensorboard')).value.port;
    showBoard(await openBoard(port, link?.key));
  };
  if (is_awaited) {
    const command = `jupyter trainer debug ${job.name} --vscode`;
    return {
      tensorboard: link ? tensorboard : undefined,
      debug: async () => `The kernel is busy with this cell. In a terminal with its environment, run: ${command}`,
    };
  }
  return {
    continue: () => ask(model, 'continue'),
    stop: () => ask(model, 'stop'),
    tensorboard,
    debug: async () => showDebugging((await ask<Debugging>(model, 'debug')).value),
  };
}

function filesThroughServer({ files, fetchFile }: Bridge, job: JobRef): FileSource | undefined {
  return files && fetchFile && { list: (search) => files(job, search), fetch: (path) => fetchFile(job, path) };
}

function filesThroughKernel(model: AnyModel): FileSource {
  return {
    list: async (search) => (await ask<FilePage>(model, 'files', search)).value,
    fetch: async (path) => (await ask<Fetched>(model, 'fetch', path)).value,
  };
}

function pushedLog(model: AnyModel): LogSource {
  return {
    isWhole: false,
    async read({ instance, search }) {
      const page = (model.get('facts') as CardFacts).log;
      const lines = page.lines.filter(
        ([, rank, text]) =>
          [String(rank), 'all'].includes(instance) && plain(text).toLowerCase().includes(search.toLowerCase()),
      );
      return { lines, total: page.total, matches: lines.length };
    },
  };
}
