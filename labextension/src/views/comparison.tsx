/** Runs side by side: a table that sorts, and their curves laid over one another. */

import type { ComponentChildren } from 'preact';
import { useState } from 'preact/hooks';
import { count, messageOf, short } from '../format';
import { type Comparison, hasEnded, type JobRef, refOf } from '../model';
import { BUTTONS } from './actions';
import { cellOf, Heading, type Key, type Order, PartHeadings, sorted, Value } from './cells';
import { Charts, lineColour } from './chart';
import { Button, Hint, StatusText } from './controls';

export interface RunsActions {
  /** Gives text for the user. */
  pull(job: JobRef): Promise<string>;
  open?(job: JobRef): Promise<void>;
  openTensorBoard?(names: string[]): Promise<void>;
}

type Props = RunsActions & { title: string; comparison: Comparison };

/** It stands out, as an input would otherwise get the credit for an edit. */
export function CodeNote({ children }: { children: ComponentChildren }) {
  return (
    <p class="jt-code-note" role="note">
      {children}
    </p>
  );
}

export function Runs({ title, comparison, pull, open, openTensorBoard }: Props) {
  const { runs, code_note, columns, charts, hints } = comparison;
  const [order, setOrder] = useState<Order>();
  const [pointed, setPointed] = useState<string>();
  const [outcome, setOutcome] = useState<unknown>();
  const names = runs.map((run) => run.name);
  const hasCode = runs.some((run) => run.code_differences?.length);
  const rows = runs.map((run) => ({ ...run, run: { name: run.name, status: run.status, code: run.code } }));
  const heading = (key: Key) => <Heading key={String(key)} column={key} order={order} onSort={setOrder} />;
  return (
    <section class="jt-card jt-runs" aria-label={`Runs of ${title}`}>
      <header class="jt-row">
        <b>{title}</b>
        <span class="jt-dim jt-fill">{count(runs.length, 'run')}</span>
        {openTensorBoard && (
          <Button action={{ ...BUTTONS.tensorboard, run: () => openTensorBoard(names) }} onDone={setOutcome} />
        )}
      </header>
      {!!outcome && <Hint isTrouble={outcome instanceof Error}>{messageOf(outcome)}</Hint>}
      {code_note && (
        <CodeNote>
          {code_note}{' '}
          {hasCode && (
            <>
              <code>%train diff</code> with two of their names shows how.
            </>
          )}
        </CodeNote>
      )}
      <div class="jt-pane">
        <table class="jt-table">
          <thead>
            <tr class="jt-parts">
              <td colSpan={hasCode ? 4 : 3} />
              <PartHeadings columns={columns} />
            </tr>
            <tr>
              {heading(['run', 'name'])}
              {heading(['run', 'status'])}
              <td />
              {hasCode && heading(['run', 'code'])}
              {columns.map(heading)}
            </tr>
          </thead>
          <tbody onPointerLeave={() => setPointed(undefined)}>
            {(order ? sorted(rows, order) : rows).map((run) => (
              <tr key={run.id} onPointerEnter={() => setPointed(run.name)} onFocusIn={() => setPointed(run.name)}>
                <th scope="row" class="jt-legend">
                  <span style={lineColour(names.indexOf(run.name))}>
                    <button type="button" disabled={!open} onClick={() => open?.(refOf(run))}>
                      {run.name}
                    </button>
                  </span>
                </th>
                <td>
                  <StatusText status={run.status} />
                  {run.reason && run.status !== 'Stopped' && (
                    <div class={run.status === 'Failed' ? 'jt-why jt-trouble' : 'jt-why jt-dim'} title={run.reason}>
                      {run.reason}
                    </div>
                  )}
                </td>
                <td class="jt-pull">
                  {hasEnded(run) && run.work === 'cell' && (
                    <Button action={{ ...BUTTONS.pull, run: () => pull(refOf(run)) }} onDone={setOutcome} />
                  )}
                </td>
                {hasCode && (
                  <td>
                    <code>{run.code ?? '–'}</code>
                  </td>
                )}
                {columns.map((column) => (
                  <Value key={String(column)} value={cellOf(run, column)} />
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      <Charts charts={charts} formatX={short} names={names} pointed={pointed} />
      {hints.map((hint) => (
        <Hint key={hint}>{hint}</Hint>
      ))}
    </section>
  );
}
