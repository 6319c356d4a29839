/** The lower part of the table of runs: the ticked runs' curves, and for two what has changed between them. */

import { useCallback, useRef, useState } from 'preact/hooks';
import { count, messageOf, short } from '../format';
import type { Api } from '../lab/api';
import { allEnded, refOf, type Summary } from '../model';
import { BUTTONS } from '../views/actions';
import { Charts, isCurve, lineColour } from '../views/chart';
import { CodeNote } from '../views/comparison';
import { Button, Hint } from '../views/controls';
import { Changes } from '../views/difference';
import { usePolling } from '../views/polling';

export interface TickedActions {
  openTensorBoard(names: string[]): Promise<void>;
  delete(...jobs: Summary[]): Promise<unknown>;
}

interface Props {
  api: Pick<Api, 'comparison' | 'difference'>;
  jobs: Summary[];
  /** The run whose curves stand out. */
  pointed?: string;
  actions: TickedActions;
  onClear(): void;
}

/** More lines than this make a chart slow, and tell nothing. */
const MOST_CHARTED = 50;

export function Ticked({ api, jobs, pointed, actions, onClear }: Props) {
  const box = useRef<HTMLElement>(null);
  const [outcome, setOutcome] = useState<unknown>();
  const [inLegend, setInLegend] = useState<string>();
  const charted = jobs.slice(0, MOST_CHARTED);
  const [names, ids] = [charted.map((job) => job.name), charted.map((job) => job.id).join()];
  const ask = useCallback(async () => {
    // Changes read from the older run to the newer, whichever was ticked first.
    const [from, to] = [...charted].sort((a, b) => a.created_s - b.created_s);
    const [comparison, changes] = await Promise.all([
      api.comparison(charted.map(refOf)),
      from && to && charted.length === 2
        ? api.difference(refOf(from), refOf(to)).then((difference) => ({ difference, from: from.name, to: to.name }))
        : undefined,
    ]);
    return { ids, comparison, changes };
  }, [api, ids]);
  const { value, trouble } = usePolling(ask, (answer) => (allEnded(answer.comparison) ? null : 1000), box);
  const standsOut = inLegend ?? pointed;
  return (
    <section ref={box} class="jt-ticked" aria-label="Ticked runs" aria-busy={value?.ids !== ids && !trouble}>
      <header class="jt-row">
        <b>{count(jobs.length, 'run')} ticked</b>
        <span class="jt-dim jt-fill">
          {jobs.length > MOST_CHARTED && `The first ${MOST_CHARTED} are compared.`}
          {jobs.length === 1 && 'Tick a second to see what has changed.'}
        </span>
        <Button action={{ ...BUTTONS.tensorboard, run: () => actions.openTensorBoard(names) }} onDone={setOutcome} />
        <Button
          action={{ ...BUTTONS.delete, hint: 'Delete the ticked jobs', run: () => actions.delete(...jobs) }}
          onDone={setOutcome}
        />
        <button type="button" class="jt-button" onClick={onClear}>
          Untick all
        </button>
      </header>
      {outcome instanceof Error && <Hint isTrouble>{messageOf(outcome)}</Hint>}
      {trouble && <Hint isTrouble>{trouble}</Hint>}
      {value?.comparison.code_note && (
        <CodeNote>
          {value.comparison.code_note} {!value.changes && 'Tick only two to see how.'}
        </CodeNote>
      )}
      <div class="jt-ticked-parts">
        <div>
          <div class="jt-legend" onPointerLeave={() => setInLegend(undefined)}>
            {names.map((name, index) => (
              <span key={name} style={lineColour(index)} onPointerEnter={() => setInLegend(name)}>
                {name}
              </span>
            ))}
          </div>
          {value && (
            <Charts
              charts={value.comparison.charts}
              formatX={short}
              names={names}
              pointed={names.find((name) => name === standsOut)}
            />
          )}
          {value && !value.comparison.charts.some(isCurve) && (
            <Hint>
              No curves. A metric gets one once it is reported twice, as with <code>this_job.report(loss=…)</code>.
            </Hint>
          )}
          {value?.comparison.hints.map((hint) => (
            <Hint key={hint}>{hint}</Hint>
          ))}
        </div>
        {value?.changes && <Changes {...value.changes} />}
      </div>
    </section>
  );
}
